"""One exported graph to a graph for each rank."""
