"""Renders stored results as terminal text and as report.html. It computes no metric."""

from medsearch_jax.report.page import render_evaluation_report, write_report
from medsearch_jax.report.text import format_evaluation, format_summary

__all__ = ["format_evaluation", "format_summary", "render_evaluation_report", "write_report"]
