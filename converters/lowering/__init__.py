"""An exported program to the ATen graph that the converters know."""
