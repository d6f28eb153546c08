"""The machinery of a race: processes, turns, checks, memory and the processor's limits."""
