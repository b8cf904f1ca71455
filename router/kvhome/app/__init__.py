"""One running replica: its settings, logs and listeners, and the wiring of its parts."""
