"""Importing Torch-TensorRT, its private API and its settings."""
