"""The PyTorch baseline does the same work as our trainer, with a step that a CUDA graph can capture."""

import importlib
import sys

import jax.numpy as jnp
import numpy as np
import pytest

from experiments.benchmarks import baselines, workloads
from medsearch_jax.genome import to_json
from medsearch_jax.genome.recipe import CHOICES
from medsearch_jax.networks import compact, ga_unet
from medsearch_jax.training import optimizers as jax_optimizers
from third_party import exchange

torch = pytest.importorskip("torch")

from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from third_party.pytorch import optimizers  # noqa: E402
from third_party.pytorch.batches import BatchSampler  # noqa: E402
from third_party.pytorch.training import Trainer  # noqa: E402

UNET = compact.compact_unet(compact.Design(2, (4, 8), separable_from=1), 1, 1)
CLASSIFIER = compact.compact_classifier(compact.Design(1, (4, 8)), 1, 1)
UNET_3D = compact.compact_unet(compact.Design(2, (4, 8), spatial_rank=3), 1, 1)
GA_UNET = ga_unet.ga_unet(ga_unet.PUBLISHED["ga_unet_lung"]._replace(blocks=3, filters=4, dropout=True), 1, 1)
NO_AUGMENTATION = {"rotation": 0, "shift": 0, "zoom": 0, "jitter": 0, "mixup": 0}


def make_split(tmp_path, segmentation=True):
    path = baselines.write_arrays(workloads.make_discs(16, segmentation=segmentation), tmp_path / "data.npz")
    return exchange.read_splits(path)["train"]


def sample_batches(split, batch_count, **recipe):
    recipe = to_json(UNET.with_recipe(**NO_AUGMENTATION | recipe))["recipe"]
    torch.manual_seed(0)
    sampler = BatchSampler(recipe, split, torch.device("cpu"), torch.channels_last, seed=0)
    batches = [sampler.sample_batch() for _ in range(batch_count)]
    return [torch.cat(tensors)[:, 0].numpy() for tensors in zip(*batches, strict=True)]


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.overloadpacket.__name__)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("genome", [UNET, CLASSIFIER, UNET_3D], ids=["segmentation", "classification", "3D"])
def test_the_driver_learns_with_the_default_recipes(genome, tmp_path):
    dataset = workloads.make_discs(16, segmentation=genome is not CLASSIFIER, spatial_rank=genome.spatial_rank)
    data_path = baselines.write_arrays(dataset, tmp_path / "data.npz", genome.spatial_rank)
    with baselines.start_driver(baselines.PYTORCH, sys.executable) as call:
        baselines.build_network(call, "run", genome, data_path)
        call("advance", name="run", steps=60)
        assert call("finish", name="run", score_on=["val"]).value[0] > 0.85


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "genome",
    [
        *(GA_UNET.with_recipe(optimizer=name) for name in CHOICES["optimizer"]),
        UNET.with_recipe(flips="all"),
        CLASSIFIER,
    ],
    ids=[*CHOICES["optimizer"], "augmented", "mixup"],
)
def test_a_capturable_step_exchanges_no_value_with_the_host(genome, precision, tmp_path, monkeypatch):
    for name in ("adam", "adamax", "rmsprop"):  # Lets their capturable implementations run on the CPU.
        module = importlib.import_module(f"torch.optim.{name}")
        monkeypatch.setattr(module, "_get_capturable_supported_devices", lambda **_: ["cpu"])
    record = to_json(genome)
    trainer = Trainer(record, make_split(tmp_path, genome is not CLASSIFIER), precision=precision)
    trainer._optimizers = optimizers.make_optimizers(trainer.network, record["recipe"], capturable=True)
    trainer.run_steps(1)
    weights = [weight.clone() for weight in trainer.network.parameters()]
    with OperatorRecorder() as recorder:
        trainer._take_step()
    assert "convolution_backward" in recorder.names
    assert not {"_local_scalar_dense", "nonzero"} & set(recorder.names)
    # These two create a host tensor for each parameter group's step counters, but only if the counters are on the CPU.
    assert recorder.names.count("lift_fresh") == (2 if genome.recipe.optimizer in ("adamax", "rmsprop") else 0)
    kernel_pairs = [pair for pair in zip(weights, trainer.network.parameters(), strict=True) if pair[0].ndim > 1]
    assert not any(torch.equal(*pair) for pair in kernel_pairs)


def test_muon_takes_the_same_first_step_as_ours(tmp_path):
    genome = GA_UNET.with_recipe(optimizer="muon", learning_rate=0.1)
    trainer = Trainer(to_json(genome), make_split(tmp_path))
    layers = {node: trainer.network.layers[node] for node, _ in jax_optimizers.get_muon_shapes(genome)}

    def to_flax_layout(layer, kernel):
        return jnp.asarray(kernel.detach().permute((2, 3, 0, 1) if layer.transposed else (2, 3, 1, 0)).numpy().copy())

    old_kernels = {node: to_flax_layout(layer, layer.weight) for node, layer in layers.items()}
    trainer.run_steps(1)
    gradients = jax_optimizers._map_params(genome, lambda node, name: jnp.zeros(genome.weights[node][name].shape))
    for node, layer in layers.items():
        gradients[node]["kernel"] = to_flax_layout(layer, layer.weight.grad)
    muon = jax_optimizers._make_muon(genome)
    updates, _ = muon.update(gradients, muon.init(gradients), gradients)
    assert any(layer.transposed for layer in layers.values())
    for node, layer in layers.items():
        expected = old_kernels[node] - 0.1 * updates[node]["kernel"]
        np.testing.assert_allclose(to_flax_layout(layer, layer.weight), expected, atol=1e-3)


def test_unaugmented_batches_visit_each_image_once_per_epoch(tmp_path):
    split = make_split(tmp_path)
    images, _ = sample_batches(split, 4)
    assert sorted(image.tobytes() for image in images) == sorted(image.tobytes() for image in split.images)


@pytest.mark.parametrize(("flips", "expected_count"), [("horizontal", 2), ("all", 8)])
def test_flips_permute_the_pixels(flips, expected_count):
    image = np.arange(16, dtype=np.float32).reshape(1, 4, 4, 1)
    images, _ = sample_batches(exchange.Split(image, image), 16, flips=flips)
    variants = [np.rot90(each, k) for k in range(4) for each in (image[0, ..., 0], image[0, :, ::-1, 0])]
    assert {each.round().tobytes() for each in images} == {each.tobytes() for each in variants[:expected_count]}


@pytest.mark.parametrize("crop", [None, 7])
def test_images_and_masks_are_warped_alike(crop, tmp_path):
    masks = make_split(tmp_path).targets
    images, targets = sample_batches(exchange.Split(masks, masks), 2, rotation=30, zoom=0.3, shift=0.2, crop=crop)
    assert images.shape == (16, crop or 16, crop or 16) and ((targets > 0.1) & (targets < 0.9)).any()
    np.testing.assert_array_equal(images, targets)


def test_capture_requires_a_gpu(tmp_path):
    with pytest.raises(ValueError, match="requires device='cuda', not 'cpu'"):
        Trainer(to_json(UNET), make_split(tmp_path), cuda_graph=True)
