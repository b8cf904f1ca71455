"""What to send, as sizes and structure. No text is made here, and nothing does I/O."""
