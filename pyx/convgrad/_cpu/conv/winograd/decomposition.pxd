from libc.stdint cimport int16_t

from convgrad._core.problem cimport Axis


cdef enum:
    MAX_PARTS = 6  # along one axis

# Some taps of an axis that lie one stride apart, and so act as a short filter of stride 1.
# Cells and outputs count from a tile's corner, before dilation.
cdef struct Part:
    int16_t taps  # how many it has
    int16_t first_tap  # the index in the kernel of the one that reads `first_cell`
    int16_t first_cell  # of the source, that it reads
    int16_t first_output  # that it feeds
    int16_t first_point  # its transformed values start here among those of the axis
    int16_t adds  # true if an earlier part feeds the same outputs

# One axis of the filter. An axis that a scheme takes as it is has a single part.
cdef struct Decomposition:
    int count  # of parts
    int points  # the transformed values of all parts: the products that a tile takes along this axis
    Part part[MAX_PARTS]

cdef bint decompose_axis(Decomposition* parts, const Axis* conv, bint backward, int outputs, int longest) noexcept nogil
