"""The built-in rewrites."""
