from libc.stdint cimport int64_t


cdef enum:
    UNKNOWN = -1  # for a spelling that Paddle does not have

cdef struct PaddingRule:
    bint is_known
    bint uses_paddings
    bint is_same  # pads for ceil(size / stride) outputs, with an odd cell after the image
    bint uses_dilations

cpdef enum FilterOrder:
    OUT_IN_TAPS  # [C_out, C, *kernel], which is convgrad's
    OUT_TAPS_IN  # [C_out, *kernel, C]
    NEITHER

cpdef PaddingRule padding_rule(const char* padding_algorithm) noexcept nogil
cpdef int layout_of(const char* data_format) noexcept nogil
cpdef int unit_activation(const char* act_type) noexcept nogil
cpdef bint is_unit_frozen(bint is_test, bint use_global_stats) noexcept nogil
cpdef FilterOrder unit_filter_order(int64_t second_length, int64_t last_length, bint is_pointwise, int64_t group,
                                    int64_t image_channels) noexcept nogil
