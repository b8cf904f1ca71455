"""The life of a request, whichever edge it came in by. Start at router.py."""
