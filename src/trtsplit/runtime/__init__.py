"""Calling a compiled model: checking its inputs and running its segments."""
