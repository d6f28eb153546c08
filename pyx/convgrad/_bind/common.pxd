from libc.stdint cimport int64_t

from convgrad.capi cimport convgrad_api, convgrad_shape, convgrad_unit_options, convgrad_window
from convgrad._core.status cimport Verdict


cdef convgrad_api table

# Opens a call from Python, on the device that holds `array`. An operand that is elsewhere will be refused.
cdef Verdict* begin(Verdict* verdict, object array) noexcept
# Raises what the checker refused; else says where the problem is to run.
cdef bint passed_for_gpu(const Verdict* verdict) except -1
# Raises what a signal handler raised, or what the status stands for.
cdef int finish(const Verdict* verdict) except -1
cdef tuple finish_query(const Verdict* verdict, const convgrad_shape* shape)

cdef const int64_t* read_ints(tuple values, int64_t* slot, Py_ssize_t room) except? NULL
cdef convgrad_unit_options read_unit_options(object values, bint accumulate) except *
cdef int read_window(tuple values, convgrad_window* window) except -1
