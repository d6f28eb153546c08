"""The filters' spectra for y or dx, numbered [group][out][in][part], and what levels.pyx needs to know of each."""

from libc.math cimport INFINITY, frexp, ldexp
from libc.string cimport memset

from convgrad._cpu.conv.fourier.state cimport Fourier, cell_count, is_widened
from convgrad._cpu.conv.fourier.tiles cimport filter_part, half_array, transform
from convgrad._cpu.kernels.simd cimport TO_SPECTRUM, WRITE, ValueSummary
from convgrad._cpu.runtime.integers cimport clamp, round_up
from convgrad._cpu.tensor.strided cimport CHANNEL, DEPTH, GROUP, OUT, PACK, move

cdef enum:
    MODERATE_EXPONENT = 24


cdef int exponent_of(const Plan* plan, double peak) noexcept nogil:
    # Values are divided by this power of 2, so that the transforms neither overflow nor underflow.
    cdef int most = 100 if plan.simd.real_bytes == 4 else 990
    cdef int exponent
    frexp(peak, &exponent)
    if is_widened(plan) or -MODERATE_EXPONENT <= exponent <= MODERATE_EXPONENT:
        return 0
    return clamp(exponent, -most, most)


cdef Strided weights_of(const Plan* plan, const FilterPart* part, int64_t spectrum) noexcept nogil:
    # In the order in which they meet a tile's cells, which for dx is last to first.
    cdef int64_t filter = spectrum // fourier_of(plan).parts
    cdef Strided w = plan.w
    cdef int axis
    w.data += (filter % plan.ins * w.step[CHANNEL] + filter // plan.ins % plan.outs * w.step[OUT]
               + filter // plan.ins // plan.outs * w.step[GROUP]
               + part.first * w.step[DEPTH + fourier_of(plan).part_axis])
    for axis in range(3 if plan.pack.backward else 0):
        w.data += (part.kernel[axis] - 1) * w.step[DEPTH + axis]
        w.step[DEPTH + axis] *= -1
    return w


cdef void transform_filter(const Plan* plan, int64_t spectrum, char* shared, char* local) noexcept nogil:
    cdef const Fourier* fourier = fourier_of(plan)
    cdef FilterPart part = filter_part(plan, spectrum % fourier.parts)
    cdef Strided w = weights_of(plan, &part, spectrum)
    cdef Strided tile = half_array(plan, local + fourier.cells_at, 0)
    cdef int64_t cells = round_up(part.reach + 1, 64)
    cdef int unused
    memset(tile.data, 0, cell_count(plan) * tile.itemsize)
    move(plan.simd, &w, &tile, [1, 1, 1, part.kernel[0], part.kernel[1], part.kernel[2]], PACK, WRITE)
    cdef ValueSummary summary = plan.simd.summarize(tile.data, cells)
    cdef int exponent = exponent_of(plan, plan.simd.peak_below(tile.data, cells, INFINITY, &unused))
    facts_of(plan, shared, spectrum)[0] = FilterFacts(
        summary.magnitudes, exponent, not summary.has_negative, not summary.has_fraction, summary.nonzeros < part.taps)
    if summary.nonzeros < part.taps:
        plan.simd.mark_from(nonzero_taps(plan, shared, spectrum), tile.data, cells, smallest_real(plan))
    if exponent:
        plan.simd.scale_below(tile.data, cells, INFINITY, ldexp(1, -exponent))
    transform(plan, TO_SPECTRUM, tile.data, shared + fourier.spectra_at + spectrum * fourier.spectrum_bytes, shared,
              local)
