"""The HTTP formats of vLLM and LMCache."""
