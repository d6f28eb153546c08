"""The layers, networks and data that are timed."""
