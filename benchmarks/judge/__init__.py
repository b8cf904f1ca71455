"""One simulated benchmark of many loads, on which every change to scheduling is run."""
