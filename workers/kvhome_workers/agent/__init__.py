"""`kvhome worker`: the optional agent beside an engine."""
