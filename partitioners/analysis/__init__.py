"""Reads an FX graph into the Table that placement works on."""
