"""The stages of a compile, and the other ways in: ``partition``, the drop-ins and ``verify``."""
