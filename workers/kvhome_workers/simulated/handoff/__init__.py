"""How KV passes from an engine that prefills to one that decodes: one file for each protocol."""
