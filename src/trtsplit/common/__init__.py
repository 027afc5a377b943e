"""What every package shares: files, records, process-wide state and torch's private API."""
