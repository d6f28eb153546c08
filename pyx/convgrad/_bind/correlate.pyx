"""Binds the correlation behind `convgrad.ndimage`, which has no entry in the C table and no GPU kernel."""

from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBUF_STRIDES, PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from libc.math cimport floor, frexp, ldexp
from libc.stdint cimport int64_t

from convgrad._bind.common cimport begin, finish
from convgrad._core.status cimport Verdict
from convgrad._cpu.kernels.simd cimport (
    NUMBER_BOOL, NUMBER_FLOAT32, NUMBER_FLOAT64, NUMBER_INT8, NUMBER_INT16, NUMBER_INT32, NUMBER_INT64, NUMBER_UINT8,
    NUMBER_UINT16, NUMBER_UINT32, NUMBER_UINT64,
)
from convgrad._cpu.ops.correlate.driver cimport run_correlate
from convgrad._cpu.ops.correlate.arguments cimport CorrelateProblem, Numbers, counted_weight, is_integer

# By NumPy's kind and item size.
NUMBER_TYPES = {
    ("b", 1): NUMBER_BOOL, ("i", 1): NUMBER_INT8, ("u", 1): NUMBER_UINT8, ("i", 2): NUMBER_INT16,
    ("u", 2): NUMBER_UINT16, ("i", 4): NUMBER_INT32, ("u", 4): NUMBER_UINT32, ("i", 8): NUMBER_INT64,
    ("u", 8): NUMBER_UINT64, ("f", 4): NUMBER_FLOAT32, ("f", 8): NUMBER_FLOAT64,
}


cdef int read_numbers(object array, int access, Numbers* numbers, int64_t* shape) except -1:
    # The caller's reference keeps the memory.
    cdef Py_buffer view
    cdef int axis
    dtype = array.dtype
    numbers.format.type, numbers.format.is_swapped = NUMBER_TYPES[dtype.kind, dtype.itemsize], not dtype.isnative
    PyObject_GetBuffer(array, &view, PyBUF_STRIDES | access)
    numbers.data = <char*>view.buf
    for axis in range(view.ndim):
        shape[axis], numbers.step[axis] = view.shape[axis], view.strides[axis] if view.shape[axis] > 1 else 0
    PyBuffer_Release(&view)
    return 0


cdef double weight_error(const double* weights, int64_t count, int digits) noexcept:
    # Whole numbers, and fractions that leave half of their type's binary digits unused, were not rounded to get there.
    cdef double weight, leading
    cdef int64_t index
    cdef int exponent
    for index in range(count):
        weight = counted_weight(weights[index])
        leading = ldexp(frexp(weight, &exponent), digits // 2)
        if weight != floor(weight) and leading != floor(leading):
            return ldexp(1, 1 - digits)
    return 0


def correlate(source, weights, int digits, tuple before, int mode, double cval, result):
    """The arrays have one rank, of 1 or more. `weights` are float64 in C order, from a type of so many digits."""
    cdef CorrelateProblem problem
    cdef Numbers taps
    cdef Verdict verdict
    cdef int axis
    problem.rank, problem.mode, problem.cval = len(before), mode, cval
    read_numbers(source, 0, &problem.source, problem.shape)
    read_numbers(result, PyBUF_WRITABLE, &problem.result, problem.shape)
    read_numbers(weights, PyBUF_C_CONTIGUOUS, &taps, problem.kernel)
    for axis in range(problem.rank):
        problem.before[axis] = before[axis]
    problem.weights = <const double*>taps.data
    problem.weight_error = weight_error(problem.weights, weights.size, digits) if is_integer(&problem.result) else 0
    begin(&verdict, source)
    with nogil:
        verdict.status = run_correlate(&verdict.context, &problem)
    finish(&verdict)
