"""Segments to networks and engines, and running those."""
