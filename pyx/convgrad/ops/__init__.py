"""Internal: the Python side of each operation, which reads the arguments and allocates the results.

Import the functions from `convgrad` itself. Names and modules under `convgrad.ops` may change in any release.
"""
