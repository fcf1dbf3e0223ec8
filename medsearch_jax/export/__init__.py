"""Trained models as ONNX files. Nothing else in the package imports onnx or onnxruntime."""

from medsearch_jax.export.writing import export_onnx

__all__ = ["export_onnx"]
