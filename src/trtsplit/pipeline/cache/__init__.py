"""A cache of all that follows export: the split graph, its Plan, and how its constants are folded."""
