"""The same agents against three fresh simulated fleets, all in this process."""
