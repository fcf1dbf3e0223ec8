"""From the values in mask files to class indices."""

IGNORE_INDEX = 255
"""The class index of an unannotated pixel, which the loss and every metric exclude."""
