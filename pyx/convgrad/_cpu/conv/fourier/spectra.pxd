from libc.stdint cimport int64_t, uint64_t

from convgrad._cpu.conv.fourier.state cimport fourier_of, is_float32, word_count
from convgrad._cpu.conv.fourier.tiles cimport FilterPart
from convgrad._cpu.conv.plan cimport Plan
from convgrad._cpu.tensor.strided cimport Strided


# Of the weights behind one spectrum.
cdef struct FilterSummary:
    double magnitudes  # the sum of theirs; NaN or Inf if a weight is
    int exponent  # they were divided by 2 to this power before they were transformed
    bint is_nonnegative  # no weight is below 0
    bint is_whole  # all are whole numbers
    bint has_zeros  # some are 0

cdef int scaling_exponent(const Plan* plan, double peak) noexcept nogil
cdef Strided weights_of(const Plan* plan, const FilterPart* part, int64_t spectrum) noexcept nogil
cdef void transform_filter(const Plan* plan, int64_t spectrum, char* shared, char* local) noexcept nogil


cdef inline FilterSummary* summary_of(const Plan* plan, char* shared, int64_t spectrum) noexcept nogil:
    return <FilterSummary*>(shared + fourier_of(plan).summaries_at) + spectrum


cdef inline uint64_t* nonzero_taps(const Plan* plan, char* shared, int64_t spectrum) noexcept nogil:
    # Marks at the cells of a tile where the taps that are not 0 lie. They are set only if the filter `has_zeros`.
    return <uint64_t*>(shared + fourier_of(plan).nonzero_taps_at) + spectrum * word_count(plan)


cdef inline double smallest_real(const Plan* plan) noexcept nogil:
    # The least subnormal number. The magnitudes from this on are all but 0.
    return 2.0 ** -149 if is_float32(plan.simd) else 2.0 ** -1074
