from libc.stdint cimport int16_t

from convgrad._core.problem cimport Axis


cdef enum:
    MAX_PARTS = 6

# Taps one stride apart, which make a problem of stride 1. Places count from a tile's corner, before dilation.
cdef struct Part:
    int16_t taps
    int16_t tap  # the one that reads the first cell
    int16_t cell, output  # the first that it reads, and the first that it feeds
    int16_t point  # its first among the axis's
    int16_t adds  # an earlier part feeds the same outputs

cdef struct Parts:
    int count, points
    Part each[MAX_PARTS]

cdef bint cut_axis(Parts* parts, const Axis* conv, bint backward, int outputs, int longest) noexcept nogil
