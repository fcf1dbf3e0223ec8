"""Images, masks and labels as researchers keep them, decoded once and split without leaks."""

from medsearch_jax.data.dataset import Dataset
from medsearch_jax.data.examples import Examples, stretch_slices
from medsearch_jax.data.formats.sample import Sample
from medsearch_jax.data.formats.writers import write_mask
from medsearch_jax.data.loading import from_arrays, load
from medsearch_jax.data.options import DataOptions
from medsearch_jax.data.preprocessing.data_schema import DataSchema
from medsearch_jax.data.preprocessing.pixels import resize
from medsearch_jax.data.preview import render_preview_grid
from medsearch_jax.data.sources.arrays import as_sample
from medsearch_jax.data.sources.inputs import Input, find_inputs
from medsearch_jax.data.splits.duplicates import match_perceptual_hashes
from medsearch_jax.data.summary import describe, describe_ignored_files, describe_patients

__all__ = [
    "DataOptions",
    "DataSchema",
    "Dataset",
    "Examples",
    "Input",
    "Sample",
    "as_sample",
    "describe",
    "describe_ignored_files",
    "describe_patients",
    "find_inputs",
    "from_arrays",
    "load",
    "match_perceptual_hashes",
    "render_preview_grid",
    "resize",
    "stretch_slices",
    "write_mask",
]
