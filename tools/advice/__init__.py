"""What to change to get fewer engines."""
