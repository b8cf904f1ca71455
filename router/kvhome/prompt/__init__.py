"""Request bytes to a fingerprint and a session id. No I/O."""
