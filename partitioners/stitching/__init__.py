"""A placement to a split module, and to a Plan."""
