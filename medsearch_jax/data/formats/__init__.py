"""File formats: from a file to an array with its geometry, and back."""
