from libc.stdint cimport int64_t, uint64_t

from convgrad._cpu.conv.fourier.tiles cimport FilterPart
from convgrad._cpu.conv.plan cimport MAX_RUN_TERMS, Worker
from convgrad._cpu.runtime.integers cimport CACHE_LINE
from convgrad._cpu.tensor.strided cimport Box, Strided


cdef enum:
    BATCH_VECTORS = 256  # enough to pay for listing the taps, and few enough for L1

# A thread's tables for the SIMD kernels of kernels/taps.h, which take a batch of vectors under a run of taps.
cdef struct TapTables:
    char sums[BATCH_VECTORS * CACHE_LINE]  # a vector of results for each; no vector is longer than a cache line
    int64_t places[BATCH_VECTORS]  # in bytes: where each vector lies in the pair of tiles
    int64_t offsets[MAX_RUN_TERMS]  # in bytes: from there to each tap's cells
    double weights[MAX_RUN_TERMS]  # room for each tap's, as reals

cdef void filter_plainly(Worker* worker, const FilterPart* part, const Strided* w, const uint64_t* marks) noexcept nogil
cdef void correlate_plainly(Worker* worker, const FilterPart* part, const Box* box,
                            const uint64_t* marks) noexcept nogil
