"""Compares the network that each distinct call converts to with eager, on seeded inputs."""
