"""The demo: grey and white matter in the averaged brain that nilearn's wheel ships."""

import importlib.util
from functools import partial
from pathlib import Path

import numpy as np

from medsearch_jax.data.formats.nifti import read_nifti
from medsearch_jax.data.formats.sample import Sample
from medsearch_jax.data.sources.index import SampleIndex, SampleRef
from medsearch_jax.errors import UserError

_TEMPLATE = "datasets/data/mni_icbm152_{}_tal_nlin_sym_09a_converted.nii.gz"
_CLASSES = ("background", "grey matter", "white matter")
_NOTE = "The demo is one averaged brain (MNI ICBM152 2009a): its scores say nothing about real patients."


def list_demo() -> SampleIndex:
    """Lists the axial slices that hold brain, halved to 96x112 pixels."""
    package = importlib.util.find_spec("nilearn")  # Importing it would take seconds.
    if package is None or package.origin is None:
        raise UserError("--data=demo needs nilearn. Install it: pip install 'medsearch_jax[demo]'")
    files = [str(Path(package.origin).parent / _TEMPLATE.format(kind)) for kind in ("t1", "gm", "wm")]
    t1, grey, white = (_read_downsampled(file) for file in files)
    masks = np.argmax([1 - grey - white, grey, white], axis=0).astype(np.uint8)
    images = np.rint(t1 * 255).astype(np.uint8)
    entries = [
        SampleRef(
            f"slice_{z:03}",
            partial(Sample, images[z : z + 1], spacing=(1.0, 2.0, 2.0)),
            partial(Sample, masks[z : z + 1]),
            patient="template",
        )
        for z in np.flatnonzero((masks > 0).mean(axis=(1, 2, 3)) > 0.05)
    ]
    return SampleIndex(
        entries,
        classes=_CLASSES,
        notes=(_NOTE,),
        containers=tuple(files),
        patient_source="the demo, which is one brain",
    )


def _read_downsampled(path: str) -> np.ndarray:
    volume = read_nifti(path).pixels[:, 4:228, 2:194].astype(np.float32)
    total = sum(volume[:, row::2, column::2] for row in (0, 1) for column in (0, 1))
    return np.asarray(total / (4 * volume.max()))
