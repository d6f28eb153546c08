# A convolution as one plain GEMM on the matrix of its windows, which exists only a tile at a time:
#
#     columns[pixel][in][tap] = x[in][pixel * stride + tap * dilation - before]
#
#     y    y[out][pixel]     = sum over k of w[out][k] * columns[pixel][k]            forward.pyx
#     dx   columns[pixel][k] = sum over out of dy[pixel][out] * w[out][k]             dx.pyx
#     dw   dw[out][k]        = sum over pixel of dy[pixel][out] * columns[pixel][k]   dw.pyx
#
# Here k counts the pairs of an input channel and a tap, in the filter's own order, and always lies in the lanes. So the
# lanes are full however few channels there are, a dense filter is read where it lies, and dx has no phases and
# multiplies no padding. The price is that each entry of the matrix is moved once; windows.pyx does that.
from libc.stdint cimport int64_t

from convgrad._cpu.conv.gemm cimport INNER_RUN_BYTES, GemmPlan, multiply
from convgrad._cpu.conv.plan cimport Plan, Worker
from convgrad._cpu.conv.skipping cimport try_skipping
from convgrad._cpu.kernels.simd cimport Gemm, Microkernel
from convgrad._cpu.runtime.integers cimport CACHE_LINE, add_buffer, balanced_size, padded_pitch
from convgrad._cpu.tensor.strided cimport Strided, is_planar, vector_bytes


cdef enum:
    # Of a row of the columns for dx and dw, unless a single channel's taps take more.
    GRADIENT_ROW_BYTES = 1024
    RUN_CHANNELS = 128  # of dy, that dx multiplies at a time

cdef struct Im2col:
    GemmPlan gemm  # its `pack_ins` are the channels of x in the columns
    int64_t tile_pixels  # in the columns, at most
    int64_t column_pitch  # bytes from one pixel's columns to the next's
    int64_t columns_at

    # For y and dx: the filter as reals, [group][out][in][tap], with the axes of the job's `w`. It is a copy in shared
    # scratch if the plan has any, and else that array itself.
    Strided filter

    int64_t dy_at  # for dx and dw: a tile's copy of it
    Strided dy  # for dw: the layout of that copy

    # For dx: the copy of the part of the filter that is being multiplied.
    int64_t weights_at
    int64_t weights_pitch
    int64_t weights_bytes


cdef inline Im2col* im2col_of(const Plan* plan) noexcept nogil:
    return <Im2col*>plan.state


cdef inline int64_t column_channels(const Plan* plan) noexcept nogil:
    # The channels of x that the columns hold at a time. For y, those that share their cache lines are gathered
    # together, unless that makes the columns far too long.
    cdef int64_t channels = plan.job.geometry.in_channels
    cdef int64_t size = plan.simd.real_bytes
    if plan.for_dw or plan.pack.backward:
        return balanced_size(channels, GRADIENT_ROW_BYTES // size // plan.taps, 1)
    cdef bint takes_lines = not is_planar(&plan.source.array) and plan.taps * CACHE_LINE <= 2 * INNER_RUN_BYTES
    cdef int64_t unit = CACHE_LINE // size if takes_lines else 1
    return min(channels, balanced_size(channels, INNER_RUN_BYTES // size // plan.taps, unit))


cdef inline void place_columns(Plan* plan, int64_t pixels) noexcept nogil:
    cdef Im2col* state = im2col_of(plan)
    state.tile_pixels = pixels
    state.column_pitch = padded_pitch(state.gemm.pack_ins * plan.taps * plan.simd.real_bytes)
    state.columns_at = add_buffer(&plan.local_bytes, pixels * state.column_pitch)


cdef inline char* columns_of(const Worker* worker) noexcept nogil:
    return worker.local + im2col_of(worker.plan).columns_at


cdef inline void multiply_columns(Worker* worker, const Gemm* whole, int64_t rows, int64_t vectors) noexcept nogil:
    # The GEMM of dx or dw, whose B and C are so many adjacent vectors wide.
    cdef const Microkernel* microkernel = worker.plan.simd.broadcast
    cdef Gemm gemm = whole[0]
    if try_skipping(worker, whole, rows, vectors):
        return
    while vectors > 0:
        multiply(worker, microkernel, &gemm, rows, min(microkernel.usual_nr, vectors))
        gemm.b += microkernel.usual_nr * vector_bytes(worker.plan.simd)
        gemm.c += microkernel.usual_nr * vector_bytes(worker.plan.simd)
        vectors -= microkernel.usual_nr
