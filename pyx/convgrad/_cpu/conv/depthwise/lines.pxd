from libc.stdint cimport int64_t

from convgrad._cpu.conv.depthwise.state cimport TapRange
from convgrad._cpu.conv.plan cimport Worker
from convgrad._cpu.kernels.simd cimport PREFETCH_FRACTION_BITS, Mode, Stencil
from convgrad._cpu.tensor.pack cimport Phase
from convgrad._cpu.tensor.strided cimport Box, Strided


cdef enum:
    PREFETCH_RATE_UNIT = 1 << PREFETCH_FRACTION_BITS  # a Prefetch's rate for one cache line per vector

# The stencil's walk over one phase of a block. The caller sets the first three fields.
cdef struct PhaseWalk:
    Strided x  # from the phase's first pixel; its data is NULL unless dw is summed
    Strided out  # likewise; its data is NULL unless y or dx is written
    Mode mode  # in which `out` is written

    Strided source
    const int64_t* count  # the phase's outputs, along all six axes
    const int64_t* taps  # its taps, along each spatial axis
    TapRange* tap_ranges[3]
    int along  # the spatial axis that the stencil slides on
    int64_t period  # between the taps of that axis that read neighbouring positions; 0 if none do
    Stencil stencil

cdef void run_stencil(Worker* worker, PhaseWalk* walk, const Box* box, const Phase* phase) noexcept nogil


cdef inline bint reads_ahead(const Worker* worker) noexcept nogil:
    # With so little work for each line to fetch, real loads do better than prefetches, some of which are dropped.
    return worker.block_prefetch.stack.rate > worker.plan.tuning.read_ahead_lines * PREFETCH_RATE_UNIT
