"""The filters' spectra for y or dx, numbered [group][out][in][part], and what levels.pyx needs to know of each."""

from libc.math cimport INFINITY, frexp, ldexp
from libc.string cimport memset

from convgrad._cpu.conv.fourier.marks cimport WORD_BITS
from convgrad._cpu.conv.fourier.state cimport Fourier, cell_count, is_widened
from convgrad._cpu.conv.fourier.tiles cimport filter_part, tile_array, transform
from convgrad._cpu.kernels.simd cimport TO_SPECTRUM, WRITE, ValueSummary
from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.runtime.integers cimport clamp, round_up
from convgrad._cpu.tensor.strided cimport CHANNEL, DEPTH, GROUP, OUT, PACK, move

# Powers of 2.
cdef enum:
    MODERATE_EXPONENT = 24  # values within this of 1 are transformed as they are
    MAX_FLOAT32_SCALING = 100  # these keep the factor itself well inside the normal numbers
    MAX_FLOAT64_SCALING = 990


cdef int scaling_exponent(const Plan* plan, double peak) noexcept nogil:
    # Values with this peak are divided by 2 to the result, so that the transforms neither overflow nor underflow.
    cdef int most = MAX_FLOAT32_SCALING if is_float32(plan.simd) else MAX_FLOAT64_SCALING
    cdef int exponent
    frexp(peak, &exponent)
    if is_widened(plan) or -MODERATE_EXPONENT <= exponent <= MODERATE_EXPONENT:
        return 0
    return clamp(exponent, -most, most)


cdef Strided weights_of(const Plan* plan, const FilterPart* part, int64_t spectrum) noexcept nogil:
    # The part of w behind a spectrum, in the order in which it meets a tile's cells. For dx that is last to first.
    cdef int64_t filter = spectrum // fourier_of(plan).parts
    cdef Strided w = plan.w
    cdef int axis
    w.data += (filter % plan.ins * w.step[CHANNEL] + filter // plan.ins % plan.outs * w.step[OUT]
               + filter // plan.ins // plan.outs * w.step[GROUP]
               + part.first_tap * w.step[DEPTH + fourier_of(plan).part_axis])
    for axis in range(3 if plan.pack.backward else 0):
        w.data += (part.kernel[axis] - 1) * w.step[DEPTH + axis]
        w.step[DEPTH + axis] *= -1
    return w


cdef void transform_filter(const Plan* plan, int64_t spectrum, char* shared, char* local) noexcept nogil:
    # Writes one spectrum to shared scratch, with its FilterSummary and its nonzero_taps.
    require(not plan.for_dw and 0 <= spectrum < fourier_of(plan).spectra)
    cdef const Fourier* fourier = fourier_of(plan)
    cdef FilterPart part = filter_part(plan, spectrum % fourier.parts)
    cdef Strided w = weights_of(plan, &part, spectrum)
    cdef Strided tile = tile_array(plan, local + fourier.cells_at, 0)
    cdef int64_t cells = round_up(part.reach + 1, WORD_BITS)
    cdef int unused
    memset(tile.data, 0, cell_count(plan) * tile.itemsize)
    move(plan.simd, &w, &tile, [1, 1, 1, part.kernel[0], part.kernel[1], part.kernel[2]], PACK, WRITE)

    cdef ValueSummary summary = plan.simd.summarize(tile.data, cells)
    cdef bint has_zeros = summary.nonzeros < part.taps
    cdef int exponent = scaling_exponent(plan, plan.simd.peak_below(tile.data, cells, INFINITY, &unused))
    summary_of(plan, shared, spectrum)[0] = FilterSummary(
        magnitudes=summary.magnitudes, exponent=exponent, is_nonnegative=not summary.has_negative,
        is_whole=not summary.has_fraction, has_zeros=has_zeros)
    if has_zeros:
        plan.simd.mark_at_least(nonzero_taps(plan, shared, spectrum), tile.data, cells, smallest_real(plan))
    if exponent:
        plan.simd.scale_below(tile.data, cells, INFINITY, ldexp(1, -exponent))
    transform(plan, TO_SPECTRUM, tile.data, shared + fourier.spectra_at + spectrum * fourier.spectrum_bytes, shared,
              local)
