"""Persistent storage: saved models and the workdir."""
