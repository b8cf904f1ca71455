"""The `kvhome` command."""
