"""The built-in operators, one per file."""
