"""Decides which segment each node runs in. Free of torch."""
