"""Moving weights between ranks."""
