"""What a program needs besides the graph: the preprocessing, and the meaning of the outputs."""

from typing import Any

from medsearch_jax.genome import Size
from medsearch_jax.model import Model

VERSION = 2


def get_fixed_input_size(model: Model) -> Size | None:
    """Returns the spatial shape that a classifier's graph takes, or None for segmentation, which takes any."""
    if model.task.segmentation:
        return None
    *depth, height, width = model.size
    return (*depth, *model.schema.compute_input_size(height, width))


def build_metadata(model: Model) -> dict[str, Any]:
    """Returns JSON values by name, as docs/export.md lists them. None of them identifies a training image."""
    schema = model.schema
    class_indices = range(len(schema.classes) if model.task.segmentation else 0)
    metadata = {
        "format_version": VERSION,
        "task": schema.task,
        "spatial_rank": model.genome.spatial_rank,
        "classes": schema.classes,
        "multilabel": schema.multilabel,
        "thresholds": [float(threshold) for threshold in model.thresholds],
        "mask_values": list(schema.mask_values or class_indices),
        "mask_colours": schema.mask_colours,
        "slice_count": None,
        **schema.describe_preprocessing(),
    }
    if fixed_size := get_fixed_input_size(model):
        metadata |= {
            "shape": fixed_size[-2:],
            "slice_count": fixed_size[0] if len(fixed_size) == 3 else None,
            "longer_side": None,
            "spacing": None,
        }
    return metadata
