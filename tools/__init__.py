"""The command line and the partition visualizer."""

__all__: list[str] = []
