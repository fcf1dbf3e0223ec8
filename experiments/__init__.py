"""Binaries that reproduce the papers and generate the result tables. Run each as `python -m experiments.NAME`."""
