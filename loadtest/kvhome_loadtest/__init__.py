"""Load tests and fleet simulation, for kvhome or any other router."""
