"""Strided operands, packed blocks, and the one routine that copies between them."""

from libc.stdint cimport uint16_t
from libc.stdlib cimport llabs

from convgrad._cpu.kernels.simd cimport WRITE, Move, MoveKernel
from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.runtime.integers cimport CACHE_LINE, padded_pitch, round_up
from convgrad._cpu.runtime.processor cimport simd_for
from convgrad._cpu.tensor.loops cimport Loop, add_loop, advance, begin_loops, find_loop, merge_loops, take_loop

# The operands of move_loops.
cdef enum:
    TENSOR = 0
    PACKED = 1


cdef Strided array_of(const Image* image) noexcept nogil:
    # The image as one group. An Image has the same axes but for GROUP.
    cdef Strided array
    cdef int axis
    array.data, array.kind, array.itemsize = image.data, image.kind, itemsize_of(image.kind)
    array.step[BATCH], array.step[GROUP], array.ahead = image.step[0], 0, 0
    for axis in range(CHANNEL, AXES):
        array.step[axis] = image.step[axis - 1]
    return array


cdef Strided image_array(const Image* image, int64_t groups) noexcept nogil:
    # An image's channels are divided among the groups.
    cdef Strided array = array_of(image)
    if groups > 1:
        array.step[GROUP] = image.shape[1] // groups * image.step[1]
    return array


cdef Strided filter_array(const Image* image, int64_t groups) noexcept nogil:
    # A filter's output channels are divided among the groups.
    cdef Strided array = array_of(image)
    if groups > 1:
        array.step[GROUP] = image.shape[0] // groups * image.step[0]
    return array


cdef Strided real_array(const Simd* simd, char* data) noexcept nogil:
    # An array of reals whose steps are all 0, until lay_out sets them.
    cdef Strided array
    cdef int axis
    array.data, array.kind, array.itemsize, array.ahead = data, real_kind(simd), simd.real_bytes, 0
    for axis in range(AXES):
        array.step[axis] = 0
    return array


cdef int64_t lay_out(Strided* array, Order order, const int64_t* count, int64_t lanes) noexcept nogil:
    # Sets the steps of a packed block that has `count` elements along each axis, and returns its size in bytes. With
    # `lanes` above 1 it leaves room for whole vectors: adjacent channels or groups are padded to a multiple of `lanes`,
    # and a plane to an odd number of cache lines.
    require(lanes > 0 and array.itemsize > 0)
    cdef int64_t size = array.itemsize
    cdef int inner = GROUP if order == GROUPS_ADJACENT else CHANNEL
    cdef int outer = GROUP + CHANNEL - inner
    cdef int axis
    if order != PLANAR:
        array.step[inner] = size
        array.step[outer] = size * round_up(count[inner], lanes)
        size = array.step[outer] * count[outer]
        # Long pixels of an even number of lines get one more, or the same channel of many would crowd a few cache sets.
        if size % (2 * CACHE_LINE) == 0 and size > 4 * CACHE_LINE:
            size += CACHE_LINE
    for axis in range(WIDTH, CHANNEL, -1):
        array.step[axis] = size
        size *= count[axis]
    array.step[BATCH] = size
    size *= count[BATCH]
    if order != PLANAR:
        return size
    array.step[CHANNEL] = padded_pitch(size) if lanes > 1 else size
    array.step[GROUP] = array.step[CHANNEL] * count[CHANNEL]
    return array.step[GROUP] * count[GROUP]


cdef bint is_planar(const Strided* array) noexcept nogil:
    # Whether a pixel's neighbours lie closer in memory than its other channels.
    cdef int64_t channel_step = llabs(array.step[CHANNEL] or array.step[GROUP])
    cdef int axis
    for axis in range(DEPTH, AXES):
        if array.step[axis] and (channel_step == 0 or llabs(array.step[axis]) < channel_step):
            return True
    return False


cdef inline Move move_of_halfword(float* value, char* place) noexcept nogil:
    # The SIMD kernels have the only conversions of 16-bit floats, so a single one goes through them too.
    return Move(packed=<char*>value, pitch=0, tensor=place, row_step=0, column_step=sizeof(uint16_t), rows=1, columns=1,
                itemsize=sizeof(uint16_t), mode=WRITE, ahead=0)


cdef double read_scalar(char* place, Kind kind) noexcept nogil:
    require(kind != OPAQUE)
    cdef float value
    cdef Move one = move_of_halfword(&value, place)
    if kind == FLOAT32 or kind == FLOAT64:
        return read_float(place, kind == FLOAT64)
    simd_for(kind).load[<int>kind](&one)
    return value


cdef void write_scalar(char* place, Kind kind, double value) noexcept nogil:
    require(kind != OPAQUE)
    cdef float narrowed = <float>value
    cdef Move one = move_of_halfword(&narrowed, place)
    if kind == FLOAT64:
        (<double*>place)[0] = value
    elif kind == FLOAT32:
        (<float*>place)[0] = narrowed
    else:
        simd_for(kind).store[<int>kind](&one)


cdef void move_loops(const Simd* simd, Loops* loops, const Strided* tensor, const Strided* packed, Direction direction,
                     Mode mode) noexcept nogil:
    # Copies between a tensor and a packed block, over loops whose operands are those two, and uses the loops up.
    # One call of a SIMD kernel takes a matrix. Its columns are the block's adjacent axis, and its rows are the
    # innermost of the tensor's other axes. The kernel transposes if that is the tensor's adjacent axis.
    cdef MoveKernel kernel
    if tensor.kind == OPAQUE:
        kernel = simd.load_opaque if direction == PACK else simd.store_opaque
    else:
        kernel = simd.load[<int>tensor.kind] if direction == PACK else simd.store[<int>tensor.kind]
    if not kernel:
        # The tensor's sum type is not the block's. Only PReLU's alpha, which takes no part in promotion, comes here.
        require(direction == PACK and mode == WRITE)
        while True:
            write_scalar(packed.data + loops.offset[PACKED], packed.kind,
                         read_scalar(tensor.data + loops.offset[TENSOR], tensor.kind))
            if not advance(loops):
                return
    merge_loops(loops)
    cdef Loop columns = take_loop(loops, find_loop(loops, PACKED, packed.itemsize))
    cdef Loop rows = take_loop(loops, 0)
    cdef Loop layers = take_loop(loops, 0)  # a call of the kernel for each
    cdef int64_t _
    cdef Move args
    args.pitch, args.row_step, args.rows = rows.step[PACKED], rows.step[TENSOR], rows.count
    args.column_step, args.columns = columns.step[TENSOR] if columns.count > 1 else tensor.itemsize, columns.count
    args.itemsize, args.mode, args.ahead = tensor.itemsize, mode, tensor.ahead
    while True:
        args.tensor, args.packed = tensor.data + loops.offset[TENSOR], packed.data + loops.offset[PACKED]
        for _ in range(layers.count):
            kernel(&args)
            args.tensor += layers.step[TENSOR]
            args.packed += layers.step[PACKED]
        if not advance(loops):
            return


cdef void move(const Simd* simd, const Strided* tensor, const Strided* packed, const int64_t* count,
               Direction direction, Mode mode) noexcept nogil:
    # Copies a box of `count` elements along each axis, which may be empty. Both arrays point at its first element.
    # `mode` applies to the destination.
    cdef Loops loops
    cdef int axis
    begin_loops(&loops)
    for axis in range(AXES - 1, -1, -1):
        if count[axis] <= 0:
            return
        add_loop(&loops, count[axis], tensor.step[axis], packed.step[axis])
    move_loops(simd, &loops, tensor, packed, direction, mode)
