"""Metrics of a trained model on a data set."""

from medsearch_jax.evaluation.assessment import compute_metrics, evaluate_model

__all__ = ["compute_metrics", "evaluate_model"]
