from cpython.object cimport PyObject
from libc.stdint cimport int64_t

from convgrad.capi cimport (
    convgrad_branch, convgrad_columns_options, convgrad_context, convgrad_conv_options, convgrad_prelu_options,
    convgrad_slice_options, convgrad_status, convgrad_tensor, convgrad_unit_options,
)
from convgrad._describe cimport Described


cdef enum:
    BRANCH_TENSORS = 13

cdef struct Job:
    convgrad_context context
    PyObject* interruption  # what a signal handler raised; owned

cdef struct DescribedBranch:
    convgrad_branch branch
    Described slot[BRANCH_TENSORS]

cdef convgrad_context* begin(Job* job) noexcept
cdef int finish(Job* job, convgrad_status status) except -1

cdef const int64_t* read_ints(tuple values, int64_t* slot, Py_ssize_t room) except? NULL
cdef convgrad_conv_options conv_options(tuple values) except *
cdef convgrad_columns_options columns_options(tuple values) except *
# `room` has 2 * CONVGRAD_MAX_RANK entries.
cdef convgrad_slice_options slice_options(tuple start, tuple step, bint accumulate, int64_t* room) except *
cdef convgrad_prelu_options prelu_options(tuple values) except *
cdef convgrad_unit_options unit_options(tuple values, bint accumulate) except *

cdef const convgrad_branch* describe_branch(object given, DescribedBranch* described) except? NULL
cdef int describe_all(tuple arrays, Described* slots, const convgrad_tensor** tensors) except -1
