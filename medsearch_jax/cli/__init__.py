"""The `medsearch` command."""
