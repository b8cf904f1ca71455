"""Real processes, programs and servers, which tests and benchmarks both start."""
