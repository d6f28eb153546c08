from libc.stdint cimport int64_t, uint64_t

from convgrad._cpu.conv.fourier.state cimport fourier_of, word_count
from convgrad._cpu.conv.fourier.tiles cimport FilterPart
from convgrad._cpu.conv.plan cimport Plan
from convgrad._cpu.tensor.strided cimport Strided


# Of the weights behind one spectrum.
cdef struct FilterFacts:
    double magnitudes  # their sum; NaN or Inf if a weight is
    int exponent  # they were divided by this power of 2
    bint is_nonnegative, is_whole, has_zeros

cdef int exponent_of(const Plan* plan, double peak) noexcept nogil
cdef Strided weights_of(const Plan* plan, const FilterPart* part, int64_t spectrum) noexcept nogil
cdef void transform_filter(const Plan* plan, int64_t spectrum, char* shared, char* local) noexcept nogil


cdef inline FilterFacts* facts_of(const Plan* plan, char* shared, int64_t spectrum) noexcept nogil:
    return <FilterFacts*>(shared + fourier_of(plan).facts_at) + spectrum


cdef inline uint64_t* nonzero_taps(const Plan* plan, char* shared, int64_t spectrum) noexcept nogil:
    # Marks, at the taps' cells in a tile. They are there only if the filter has zeros.
    return <uint64_t*>(shared + fourier_of(plan).nonzero_taps_at) + spectrum * word_count(plan)


cdef inline double smallest_real(const Plan* plan) noexcept nogil:
    return 2.0 ** -149 if plan.simd.real_bytes == 4 else 2.0 ** -1074
