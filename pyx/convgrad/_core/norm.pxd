from libc.stdint cimport int64_t

from convgrad.capi cimport convgrad_shape, convgrad_tensor, convgrad_unit_options
from convgrad._core.call cimport Call
from convgrad._core.geometry cimport Frame
from convgrad._core.problem cimport FLOAT32, FLOAT64, Image, Kind, UnitProblem, Vector
from convgrad._core.status cimport Verdict
from convgrad._core.tensor cimport Operand


# A check under way. Its first image sets everything from `x` on.
cdef struct Unit:
    Call call
    convgrad_unit_options options
    bint backward
    const Operand* x  # has the data's type
    Frame frame
    convgrad_shape shape  # of the output

# Checks the options, and starts `problem` with them.
cdef void begin_unit(
    Unit* unit, Verdict* verdict, bint backward, const convgrad_unit_options* given, UnitProblem* problem
) noexcept nogil
# Whether the pass computes the activation's argument, and so reads the biases and z.
cdef bint reads_argument(const Unit* unit, const UnitProblem* problem) noexcept nogil
cdef Image take_output_image(Unit* unit, const char* name, const convgrad_tensor* tensor, int use) noexcept nogil
cdef Vector take_parameter(Unit* unit, const char* name, const convgrad_tensor* tensor, int use) noexcept nogil
cdef Vector take_statistic(Unit* unit, const char* name, const convgrad_tensor* tensor, int use) noexcept nogil
cdef Vector take_running(Unit* unit, const char* name, const convgrad_tensor* tensor) noexcept nogil
cdef void take_images(
    Unit* unit, const convgrad_tensor* z, const convgrad_tensor* y_or_dy, const convgrad_tensor* dz,
    UnitProblem* problem,
) noexcept nogil
# `size` is in bytes.
cdef void take_mask(Unit* unit, const convgrad_tensor* mask, int64_t size, UnitProblem* problem) noexcept nogil
cdef void expect_batch(Unit* unit, const UnitProblem* problem) noexcept nogil


cdef inline Kind statistics_kind(const Unit* unit) noexcept nogil:
    return FLOAT64 if unit.x.view.kind == FLOAT64 else FLOAT32
