"""Where a turn goes. Synchronous, with no I/O, and handed the time, so a simulation can run it."""
