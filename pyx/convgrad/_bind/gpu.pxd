from libc.stdint cimport int64_t

from convgrad._core.problem cimport Geometry, Image, View


# `array` is the DeviceArray that was checked. What is not present gives None.
cdef object view_from(const char* data, object array, int rank, const int64_t* shape, const int64_t* step)
cdef object image_of(const Image* image, object array)
cdef object view_of(const View* view, object array)
cdef object vector_of(object array)
cdef object geometry_of(const Geometry* checked)

# As in _gpu/array.py.
cdef object launching(object read, object written)
