"""The written file, run in ONNX Runtime, against `Model.probabilities`."""

import numpy as np
import pytest

from medsearch_jax.export import export_onnx
from medsearch_jax.genome.op import OP_REGISTRY
from medsearch_jax.model import make_variable_template
from medsearch_jax.morphisms import OPERATORS, apply_edits, draw_edits
from medsearch_jax.networks.compact import Design, compact_classifier, compact_unet
from medsearch_jax.networks.ga_unet import Genes, ga_unet
from tests.export.samples import assert_same_probabilities, make_model, make_pixels, open_onnx
from tests.model.samples import build_genome_with_every_op

INITIAL_GENOMES = [
    compact_unet(Design(4, (4, 6)), 1, 1),
    compact_classifier(Design(2, (4, 6)), 3, 4),
    ga_unet(Genes(3, 2, 4, "elu", "average", False, True, "adam", 1e-3, 8), 2, 3),
    ga_unet(Genes(3, 2, 5, "leaky_relu", "max", True, False, "adam", 1e-3, 8), 1, 1, segmentation=False),
    build_genome_with_every_op(1, 3),
]


def make_morphed_genome(index):
    rng = np.random.default_rng(index)
    edits, _ = draw_edits(rng, INITIAL_GENOMES[index], OPERATORS.values(), 6)
    return apply_edits(INITIAL_GENOMES[index], make_variable_template(INITIAL_GENOMES[index]), edits)[0]


@pytest.mark.parametrize("index", range(len(INITIAL_GENOMES)))
def test_random_morphed_genomes(index, tmp_path):
    model = make_model(
        make_morphed_genome(index)
    )  # With its own weights: a morphism's closed gates would hide the new nodes.
    sizes = [(21, 30), (1, 1), (31, 32), (8, 17)] if model.task.segmentation else [(21, 30)]
    batches = [make_pixels(count, *size, model.genome.channels) for size in sizes for count in (1, 2)]
    assert_same_probabilities(model, export_onnx(model, tmp_path / "model.onnx"), batches)


def test_morphed_genomes_cover_every_op():
    genomes = [make_morphed_genome(index) for index in range(len(INITIAL_GENOMES))]
    assert not set(genomes) & set(INITIAL_GENOMES)
    built_in = {op for op in OP_REGISTRY.values() if op.__module__.startswith("medsearch_jax.")}
    assert {type(node.op) for genome in genomes for node in genome.nodes} == built_in


def test_multilabel_classifier_with_a_pooling_grid(tmp_path):
    model = make_model(build_genome_with_every_op(3, 2, grid=4), thresholds=(0.2, 0.7), multilabel=True)
    path = export_onnx(model, tmp_path / "model.onnx")
    assert_same_probabilities(model, path, [make_pixels(3, 21, 30, 3)])
    session = open_onnx(path)
    declared = [(value.name, value.shape) for value in (*session.get_inputs(), *session.get_outputs())]
    assert declared == [("pixels", ["batch", 21, 30, 3]), ("probabilities", ["batch", 2])]
