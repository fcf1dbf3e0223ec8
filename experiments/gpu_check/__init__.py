"""Checks and times the trainer on JAX's default device, beside PyTorch."""
