"""Real engines on the CPU."""
