"""Talking to vLLM and SGLang."""
