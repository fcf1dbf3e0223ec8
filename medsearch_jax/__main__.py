"""`python -m medsearch_jax` is the `medsearch` command."""

from medsearch_jax.cli.main import main

if __name__ == "__main__":
    main()
