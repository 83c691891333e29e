"""The built-in shapes."""
