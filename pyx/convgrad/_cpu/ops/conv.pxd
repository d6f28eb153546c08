from convgrad.capi cimport convgrad_context, convgrad_status
from convgrad._core.problem cimport ConvGradProblem, ConvProblem
from convgrad._cpu.conv.job cimport Job


cdef convgrad_status run_conv(convgrad_context* context, const ConvProblem* problem) noexcept nogil
cdef convgrad_status run_conv_transpose(convgrad_context* context, const ConvProblem* problem) noexcept nogil
cdef convgrad_status run_conv_grad(convgrad_context* context, const ConvGradProblem* problem) noexcept nogil
cdef void describe_conv_grad(Job* job, const ConvGradProblem* problem) noexcept nogil
