"""How every suite is measured: processes, checks, the race and its results."""
