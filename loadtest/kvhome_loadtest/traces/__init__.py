"""Public trace formats, read as workloads."""
