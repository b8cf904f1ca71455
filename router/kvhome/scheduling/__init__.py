"""Whether a request goes now, waits or is refused. No I/O, and handed the time."""
