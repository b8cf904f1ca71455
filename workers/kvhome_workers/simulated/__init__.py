"""An engine and a KV pool that need no GPU: a model without I/O, and a server around it."""
