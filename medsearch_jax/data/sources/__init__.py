"""Sources: from a directory, manifest, archive or TFDS name to a sample index."""
