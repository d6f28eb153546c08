"""The values of `algorithm`, with their numbers in convgrad.h."""

ALGORITHMS = {"auto": 0, "direct": 1, "fast": 2}
