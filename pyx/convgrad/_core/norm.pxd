from libc.stdint cimport int64_t

from convgrad.capi cimport convgrad_shape, convgrad_tensor, convgrad_unit_options
from convgrad._core.call cimport OperandList
from convgrad._core.geometry cimport Frame
from convgrad._core.problem cimport FLOAT32, FLOAT64, Image, Kind, NormProblem, Vector
from convgrad._core.status cimport Verdict
from convgrad._core.tensor cimport Operand


# A check under way. Its first image sets everything from `x` on.
cdef struct NormCheck:
    OperandList call
    convgrad_unit_options options
    bint backward
    const Operand* x  # has the data's type
    Frame frame
    convgrad_shape shape  # of the output

# Checks the options, and starts `problem` with them.
cdef void begin_norm_check(
    NormCheck* check, Verdict* verdict, bint backward, const convgrad_unit_options* given, NormProblem* problem
) noexcept nogil
# Whether the pass computes the activation's argument, and so reads the biases and z.
cdef bint reads_argument(const NormCheck* check, const NormProblem* problem) noexcept nogil
cdef Image take_output_image(NormCheck* check, const char* name, const convgrad_tensor* tensor, int use) noexcept nogil
cdef Vector take_parameter(NormCheck* check, const char* name, const convgrad_tensor* tensor, int use) noexcept nogil
cdef Vector take_statistic(NormCheck* check, const char* name, const convgrad_tensor* tensor, int use) noexcept nogil
cdef Vector take_running(NormCheck* check, const char* name, const convgrad_tensor* tensor) noexcept nogil
cdef void take_slopes(NormCheck* check, NormProblem* problem) noexcept nogil  # PReLU's, and their gradient
cdef void take_images(
    NormCheck* check, const convgrad_tensor* z, const convgrad_tensor* y_or_dy, const convgrad_tensor* dz,
    NormProblem* problem,
) noexcept nogil
# `size` is in bytes.
cdef void take_mask(NormCheck* check, const convgrad_tensor* mask, int64_t size, NormProblem* problem) noexcept nogil
cdef void expect_batch(NormCheck* check, const NormProblem* problem) noexcept nogil


cdef inline Kind statistics_kind(const NormCheck* check) noexcept nogil:
    return FLOAT64 if check.x.view.kind == FLOAT64 else FLOAT32
