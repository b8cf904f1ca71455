"""A cache-affinity router for LLM fleets."""
