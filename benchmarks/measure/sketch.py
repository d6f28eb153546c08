"""Compares large results across processes by a few numbers.

A sketch sums every element of an array, under random signs, into 64 buckets. That keeps distances: two sketches
differ by about the same relative norm as the arrays do, wherever the wrong elements lie.
"""

from math import inf

import numpy as np

from benchmarks.workloads.operands import Array
from benchmarks.workloads.problems import Case

Sketch = list[float]

BUCKETS = 64
WIDTH = BUCKETS * 67
TOLERANCES = {"float64": 1e-11, "float32": 1e-3, "float16": 5e-3, "bfloat16": 3e-2}
MASK_TOLERANCE = 2e-2  # rounding flips a few bits of a ReLU mask, and each flip is a whole term of the gradient


def sketch(array: Array) -> Sketch:
    flat: Array = np.ravel(array).astype(np.float64 if array.itemsize == 8 else np.float32, copy=False)
    rows, rest = divmod(flat.size, WIDTH)
    signs = np.random.default_rng(0).choice([-1, 1], WIDTH + rows).astype(flat.dtype)
    # einsum, because a matrix product would leave BLAS threads spinning beside the contender's.
    folded = np.einsum("r,rw->w", signs[WIDTH:], flat[: rows * WIDTH].reshape(rows, WIDTH)).astype(np.float64)
    folded[:rest] += flat[rows * WIDTH :]
    return [float(bucket) for bucket in (folded * signs[:WIDTH]).reshape(-1, BUCKETS).sum(axis=0)]


def tolerance_of(case: Case) -> float:
    """Of the norm of a result's error, over the result's own."""
    return MASK_TOLERANCE if case.operation == "resnet_unit_grad" else TOLERANCES[case.dtype]


def disagreement(case: Case, results: list[Sketch], reference: list[Sketch]) -> str:
    """Says how the results are wrong, or nothing if they are right."""
    if len(results) != len(reference):
        return f"{len(results)} results instead of {len(reference)}"
    for number, (got, expected) in enumerate(zip(results, reference, strict=True)):
        error = np.linalg.norm(np.subtract(got, expected)) / np.linalg.norm(expected) if np.isfinite(got).all() else inf
        if not error <= tolerance_of(case):
            return f"result {number} is off by {error:.1e}"
    return ""
