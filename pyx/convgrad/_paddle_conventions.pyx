"""What Paddle's attributes mean. `convgrad.phi` asks from Python, and `convgrad.paddle` from kernels with no GIL."""

from libc.string cimport strcmp

from convgrad.capi cimport CONVGRAD_ACT_NONE, CONVGRAD_ACT_RELU, CONVGRAD_CHANNELS_FIRST, CONVGRAD_CHANNELS_LAST

DATA_FORMATS = ("NCHW", "NCDHW", "AnyLayout", "NHWC", "NDHWC")
PADDING_ALGORITHMS = ("EXPLICIT", "VALID", "SAME")
UNIT_ACTIVATIONS = ("relu", "")


cpdef PaddingRule padding_rule(const char* padding_algorithm) noexcept nogil:
    cdef bint is_explicit = strcmp(padding_algorithm, "EXPLICIT") == 0
    cdef bint is_valid = strcmp(padding_algorithm, "VALID") == 0
    cdef bint is_same = strcmp(padding_algorithm, "SAME") == 0
    return PaddingRule(is_known=is_explicit or is_valid or is_same, uses_paddings=is_explicit, is_same=is_same,
                       uses_dilations=not is_same)


cpdef int layout_of(const char* data_format) noexcept nogil:
    # A convolution takes each of these at any rank.
    if strcmp(data_format, "NHWC") == 0 or strcmp(data_format, "NDHWC") == 0:
        return CONVGRAD_CHANNELS_LAST
    if strcmp(data_format, "NCHW") == 0 or strcmp(data_format, "NCDHW") == 0 or strcmp(data_format, "AnyLayout") == 0:
        return CONVGRAD_CHANNELS_FIRST
    return UNKNOWN


cpdef int unit_activation(const char* act_type) noexcept nogil:
    if strcmp(act_type, "relu") == 0:
        return CONVGRAD_ACT_RELU
    return CONVGRAD_ACT_NONE if strcmp(act_type, "") == 0 else UNKNOWN


cpdef bint is_unit_frozen(bint is_test, bint use_global_stats) noexcept nogil:
    # Whether the fused unit normalises with its running statistics. It saves the state for a gradient all the same.
    return is_test or use_global_stats


cpdef FilterOrder unit_filter_order(int64_t second_length, int64_t last_length, bint is_pointwise, int64_t group,
                                    int64_t image_channels) noexcept nogil:
    # The order of the fused unit's filter under "NHWC", from the lengths of its axes. Paddle also takes the filter of a
    # plain convolution there, if that `is_pointwise`: if all of its axes after the second have length 1.
    if group < 1 or image_channels % group != 0:
        return NEITHER
    if last_length == image_channels // group:
        return OUT_TAPS_IN
    return OUT_IN_TAPS if is_pointwise and second_length == image_channels // group else NEITHER
