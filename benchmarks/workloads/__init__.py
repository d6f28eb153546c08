"""The layers that are timed on either device, and their operands."""
