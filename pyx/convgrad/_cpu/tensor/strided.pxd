# Strided arrays of six axes, boxes within them, and access to single values. A "real" is a value of the type that a
# Simd keeps its sums in: float64 for float64 data, and float32 for the rest.
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from convgrad._core.problem cimport FLOAT32, FLOAT64, OPAQUE, Image, Kind, Vector
from convgrad._cpu.kernels.simd cimport Mode, Simd
from convgrad._cpu.tensor.loops cimport Loops


# The axes of an array. A filter keeps its output channels where an image has its batch.
cdef enum:
    BATCH = 0
    OUT = 0
    GROUP = 1
    CHANNEL = 2
    DEPTH = 3
    HEIGHT = 4
    WIDTH = 5
    AXES = 6

# An image, a filter or a packed block of either, with its channels split by group. It has no shape: a Box or an array
# of counts goes with it. The element at `index` is at data + the sum over the axes of index[axis] * step[axis].
cdef struct Strided:
    char* data
    Kind kind
    int64_t itemsize  # in bytes
    int64_t step[AXES]  # in bytes
    int64_t ahead  # for prefetching: bytes from an element to its counterpart in the next move; 0 if not known

# The indices from `start` up to start + count along each axis.
cdef struct Box:
    int64_t start[AXES]
    int64_t count[AXES]

# The layout of a packed block, from its outermost axis in.
cdef enum Order:
    CHANNELS_ADJACENT  # [batch][depth][height][width][group][channel]
    GROUPS_ADJACENT  # [batch][depth][height][width][channel][group]
    PLANAR  # [group][channel][batch][depth][height][width]

cdef enum Direction:
    PACK  # from the tensor to the packed block
    UNPACK  # the reverse

cdef Strided image_array(const Image* image, int64_t groups) noexcept nogil
cdef Strided filter_array(const Image* image, int64_t groups) noexcept nogil
cdef Strided real_array(const Simd* simd, char* data) noexcept nogil
cdef int64_t lay_out(Strided* array, Order order, const int64_t* count, int64_t lanes) noexcept nogil
cdef bint is_planar(const Strided* array) noexcept nogil
cdef void move_loops(const Simd* simd, Loops* loops, const Strided* tensor, const Strided* packed, Direction direction,
                     Mode mode) noexcept nogil
cdef void move(const Simd* simd, const Strided* tensor, const Strided* packed, const int64_t* count,
               Direction direction, Mode mode) noexcept nogil
cdef double read_scalar(char* place, Kind kind) noexcept nogil
cdef void write_scalar(char* place, Kind kind, double value) noexcept nogil


cdef inline int64_t itemsize_of(Kind kind) noexcept nogil:
    # In bytes, for a float kind.
    return 8 if kind == FLOAT64 else 4 if kind == FLOAT32 else 2


cdef inline Kind real_kind(const Simd* simd) noexcept nogil:
    return FLOAT64 if simd.real_bytes == 8 else FLOAT32


cdef inline int64_t vector_bytes(const Simd* simd) noexcept nogil:
    return simd.lanes * simd.real_bytes


cdef inline void set_real(const Simd* simd, char* reals, int64_t index, double value) noexcept nogil:
    if simd.real_bytes == 8:
        (<double*>reals)[index] = value
    else:
        (<float*>reals)[index] = <float>value


cdef inline double read_float(const char* place, bint is_float64) noexcept nogil:
    # At any address, as a filter or a parameter may have.
    cdef double wide
    cdef float narrow
    if is_float64:
        memcpy(&wide, place, sizeof(wide))
        return wide
    memcpy(&narrow, place, sizeof(narrow))
    return narrow


cdef inline double get_real(const Simd* simd, const char* reals, int64_t index) noexcept nogil:
    return read_float(reals + index * simd.real_bytes, simd.real_bytes == 8)


cdef inline double read_value(const Vector* vector, int64_t index) noexcept nogil:
    cdef char* place = vector.data + index * vector.step
    if vector.kind == FLOAT32 or vector.kind == FLOAT64:
        return read_float(place, vector.kind == FLOAT64)
    return read_scalar(place, vector.kind)


cdef inline void write_value(const Vector* vector, int64_t index, double value, bint accumulate) noexcept nogil:
    cdef char* place = vector.data + index * vector.step
    if accumulate:
        value += read_value(vector, index)
    if vector.kind == FLOAT64:
        (<double*>place)[0] = value
    else:
        write_scalar(place, vector.kind, value)


cdef inline int64_t offset_of(const Strided* array, const int64_t* index) noexcept nogil:
    cdef int64_t offset = 0
    cdef int axis
    for axis in range(AXES):
        offset += index[axis] * array.step[axis]
    return offset


cdef inline Strided array_at(const Strided* array, const int64_t* index) noexcept nogil:
    # The same array, with its origin moved to `index`.
    cdef Strided moved = array[0]
    moved.data += offset_of(array, index)
    return moved


cdef inline Strided array_in(const Strided* layout, char* data) noexcept nogil:
    # An array with the steps and type of `layout`, over other memory.
    cdef Strided placed = layout[0]
    placed.data = data
    return placed


cdef inline int64_t pixels_of(const int64_t* count) noexcept nogil:
    return count[BATCH] * count[DEPTH] * count[HEIGHT] * count[WIDTH]


cdef inline int64_t volume_of(const int64_t* count) noexcept nogil:
    return pixels_of(count) * count[GROUP] * count[CHANNEL]


cdef inline Kind kind_to_copy(int64_t itemsize) noexcept nogil:
    # The kind under which to move elements of any type unchanged. Loading and storing leave a float's bits alone, so
    # its kernels, which can transpose, serve any type of its size.
    return FLOAT64 if itemsize == 8 else FLOAT32 if itemsize == 4 else OPAQUE
