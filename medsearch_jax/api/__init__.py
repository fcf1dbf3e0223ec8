"""Whole jobs, as the commands and Python users ask for them."""
