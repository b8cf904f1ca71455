"""What runs beside an engine, or in place of one."""
