"""Finds small, accurate neural networks for medical images.

The names here are imported on first use, so that `medsearch --help` does not wait for JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from medsearch_jax.api.evaluation import evaluate as evaluate
    from medsearch_jax.api.prediction import predict_files as predict_files
    from medsearch_jax.api.runs import Run as Run
    from medsearch_jax.api.runs import run_search as run_search
    from medsearch_jax.api.runs import run_training as run_training
    from medsearch_jax.data import DataOptions as DataOptions
    from medsearch_jax.data import from_arrays as from_arrays
    from medsearch_jax.data import load as load
    from medsearch_jax.errors import UserError as UserError
    from medsearch_jax.export import export_onnx as export_onnx
    from medsearch_jax.store.models import load_model as load_model
    from medsearch_jax.store.models import save_model as save_model

_HOMES = {
    "DataOptions": "data",
    "Run": "api.runs",
    "UserError": "errors",
    "evaluate": "api.evaluation",
    "export_onnx": "export",
    "from_arrays": "data",
    "load": "data",
    "load_model": "store.models",
    "predict_files": "api.prediction",
    "run_search": "api.runs",
    "run_training": "api.runs",
    "save_model": "store.models",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(_HOMES)
