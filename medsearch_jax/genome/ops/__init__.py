"""The built-in ops."""
