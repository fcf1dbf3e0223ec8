"""Timing benchmarks, most of them against the baselines in third_party/."""
