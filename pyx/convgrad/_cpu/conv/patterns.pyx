"""Recognises the operands on which a transform's rounding errors would show: boxes, discs, Gaussians, masks, counts.
It also recognises two kinds on which a plain sum is the faster: many infinities, and nearly only zeros. Products of
integers decline the same operands, and also those with fewer zeros that are still faster to skip.

A filter is judged by output channel. A trained one has a negative weight and no tap of zeros, which its first few
weights prove, so little of it is read.
"""

from libc.math cimport fabs, floor, sqrt
from libc.stdint cimport int16_t, int32_t, int64_t, uint64_t

from convgrad.capi cimport CONVGRAD_ACT_LEAKY_RELU
from convgrad._core.problem cimport BFLOAT16, FLOAT64, Axis, Geometry
from convgrad._cpu.conv.job cimport GENERAL, INFINITIES, MOSTLY_ZEROS, NONNEGATIVE, WHOLE_NUMBERS, ZERO_TAPS, Job
from convgrad._cpu.conv.roofline cimport LONG_FILTER_TAPS
from convgrad._cpu.conv.sparse_gemm cimport LATENCY_VECTORS
from convgrad._cpu.runtime.processor cimport dot_microkernel
from convgrad._cpu.tensor.prologue cimport NormGrad, Source
from convgrad._cpu.tensor.strided cimport AXES, BATCH, CHANNEL, DEPTH, GROUP, HEIGHT, OUT, WIDTH, Strided, read_scalar


cdef extern from * nogil:
    """
    typedef int64_t unaligned_int64 __attribute__((aligned(1), may_alias));
    typedef int32_t unaligned_int32 __attribute__((aligned(1), may_alias));
    typedef int16_t unaligned_int16 __attribute__((aligned(1), may_alias));
    """
    ctypedef int64_t unaligned_int64
    ctypedef int32_t unaligned_int32
    ctypedef int16_t unaligned_int16
    void __builtin_prefetch(const void* address)

cdef enum:
    SAMPLES_AT_ONCE = 16  # whose misses in the cache overlap; the rest of the team waits meanwhile
    WHOLE_SAMPLES = 1024  # elements that have to be whole numbers; other data ends the search at once
    MAX_INFINITY_SAMPLES = 128
    CYCLES_PER_SAMPLE = 20000  # of the pass, for which one element is looked at: each is a miss in the cache

# When an image is MOSTLY_ZEROS. At 92% of zeros, skipping them is about as fast as Winograd's method at its best.
cdef enum:
    ZERO_SAMPLES = 128
    MAX_NONZEROS = 10  # among those
    FEW_NONZEROS = 2  # up to which it does not matter how they lie. More have to be scattered, as shown by
    PROBES = 8  # pieces of a row, of which half have a value. Else that method would skip whole tiles.
    PROBE_PIXELS = 6  # as in the row of a tile

# The share of zeros is sampled until it is so many standard deviations from the one at which integers break even.
cdef enum:
    CLEAR_DEVIATIONS = 3
    MAX_DENSITY_SAMPLES = 1024

# Flags for what has been seen among some values.
cdef enum:
    HAS_NONZERO = 1
    HAS_NEGATIVE = 2
    HAS_FRACTION = 4
    HAS_INFINITY = 8

# From these magnitudes on a value counts as infinite, since the sums of a transform may overflow.
cdef double HUGE_FLOAT32 = 1e33, HUGE_FLOAT64 = 1e303

# Knuth's linear congruential generator, whose low bits are the least random.
cdef uint64_t LCG_MULTIPLIER = 6364136223846793005ULL, LCG_INCREMENT = 1442695040888963407ULL


cdef inline int magnitude_flags(const Strided* array, char* place) noexcept nogil:
    # Inf and NaN have no fraction: they may well stand for what is missing among whole numbers.
    cdef double magnitude = fabs(read_scalar(place, array.kind))
    cdef double huge = HUGE_FLOAT64 if array.kind == FLOAT64 else HUGE_FLOAT32
    return ((magnitude != 0) * HAS_NONZERO | (magnitude > floor(magnitude)) * HAS_FRACTION
            | (magnitude > huge) * HAS_INFINITY)


cdef inline int64_t draw_offset(uint64_t* state, const Strided* image, const int64_t* count) noexcept nogil:
    # That of the next element of a fixed scatter. A random fraction of 32 bits picks its place along each axis.
    cdef int64_t offset = 0
    cdef int axis
    for axis in range(AXES):
        state[0] = state[0] * LCG_MULTIPLIER + LCG_INCREMENT
        offset += <int64_t>((state[0] >> 32) * <uint64_t>count[axis] >> 32) * image.step[axis]
    return offset


cdef void measure_image(int64_t* count, const Geometry* shape, bint is_output) noexcept nogil:
    # The size of x, or of dy if `is_output`, along each axis.
    cdef int axis
    count[BATCH], count[GROUP] = shape.batch, shape.groups
    count[CHANNEL] = shape.out_channels if is_output else shape.in_channels
    for axis in range(3):
        count[DEPTH + axis] = shape.axis[axis].output if is_output else (
            shape.border.size[axis] if shape.border.mode else shape.axis[axis].input)


cdef bint sample_has(int flag, int64_t least, int64_t samples, const Strided* image, const Geometry* shape,
                     bint is_output) noexcept nogil:
    # Whether at least so many among some elements of the image have a flag. To miss them costs time alone.
    cdef int64_t count[AXES]
    cdef char* places[SAMPLES_AT_ONCE]
    cdef uint64_t state = 1
    cdef int64_t sample
    measure_image(count, shape, is_output)
    while samples > 0:
        for sample in range(min(samples, <int64_t>SAMPLES_AT_ONCE)):
            places[sample] = image.data + draw_offset(&state, image, count)
            __builtin_prefetch(places[sample])
        for sample in range(min(samples, <int64_t>SAMPLES_AT_ONCE)):
            least -= magnitude_flags(image, places[sample]) & flag != 0
            if least == 0:
                return True
        samples -= SAMPLES_AT_ONCE
    return False


cdef inline bint looks_whole(const Strided* image, const Geometry* shape, bint is_output) noexcept nogil:
    return not sample_has(HAS_FRACTION, 1, WHOLE_SAMPLES, image, shape, is_output)


cdef bint has_value(const Strided* image, char* first, int64_t pixels, int64_t channels) noexcept nogil:
    # Whether a piece of a row has anything but zeros.
    cdef int64_t pixel, channel
    for channel in range(channels):
        for pixel in range(pixels):
            if magnitude_flags(image, first + channel * image.step[CHANNEL] + pixel * image.step[WIDTH]):
                return True
    return False


cdef bint is_mostly_zeros(const Plan* plan, const Source* source, bint is_output) noexcept nogil:
    # Only for Winograd's method, and where the plain sum in its place would skip them at full speed.
    cdef const Geometry* shape = &plan.job.geometry
    cdef int64_t other_channels = shape.in_channels if is_output else shape.out_channels
    if (plan.algorithm.tolerates >= MOSTLY_ZEROS or plan.taps >= LONG_FILTER_TAPS or source.norm
            or other_channels < LATENCY_VECTORS * plan.simd.lanes or (plan.job.kind == BFLOAT16 and dot_microkernel())
            or sample_has(HAS_NONZERO, MAX_NONZEROS + 1, ZERO_SAMPLES, &source.array, shape, is_output)):
        return False
    if not sample_has(HAS_NONZERO, FEW_NONZEROS + 1, ZERO_SAMPLES, &source.array, shape, is_output):
        return True
    cdef int64_t starts[AXES]
    cdef uint64_t state = 1
    cdef int64_t found = 0
    measure_image(starts, shape, is_output)
    cdef int64_t channels = starts[CHANNEL], pixels = min(starts[WIDTH], <int64_t>PROBE_PIXELS)
    starts[CHANNEL], starts[WIDTH] = 1, starts[WIDTH] - pixels + 1
    for _probe in range(PROBES):
        found += has_value(&source.array, source.array.data + draw_offset(&state, &source.array, starts), pixels,
                           channels)
    return 2 * found >= PROBES


cdef inline int sign_flags(const char* place, int64_t itemsize) noexcept nogil:
    # From the bits, moved to the top of a word, which serves every float type with no conversion.
    cdef int64_t bits
    if itemsize == 8:
        bits = (<const unaligned_int64*>place)[0]
    elif itemsize == 4:
        bits = <int64_t>(<uint64_t>(<const unaligned_int32*>place)[0] << 32)
    else:
        bits = <int64_t>(<uint64_t>(<const unaligned_int16*>place)[0] << 48)
    cdef bint is_nonzero = <uint64_t>bits << 1 != 0  # without the sign bit
    return is_nonzero * (HAS_NONZERO | (bits < 0) * HAS_NEGATIVE)


cdef inline int scan_weights(const Plan* plan, char* weights, int wanted, int* in_every_tap) noexcept nogil:
    # Reads each tap of one output channel, through its input channels until it has shown one of the `wanted` flags.
    # Returns the flags seen, and clears in `in_every_tap` those that some tap lacks. Without `in_every_tap`, the first
    # tap to show a wanted flag ends the search.
    cdef const Axis* axes = plan.job.geometry.axis
    cdef const Strided* w = &plan.w
    cdef int64_t deep, down, across, channel
    cdef int seen = 0
    cdef int of_tap
    cdef char* tap
    for deep in range(axes[0].kernel):
        for down in range(axes[1].kernel):
            for across in range(axes[2].kernel):
                tap, of_tap = weights + deep * w.step[DEPTH] + down * w.step[HEIGHT] + across * w.step[WIDTH], 0
                for channel in range(plan.ins):
                    of_tap |= sign_flags(tap + channel * w.step[CHANNEL], w.itemsize)
                    if wanted == HAS_FRACTION:
                        of_tap |= magnitude_flags(w, tap + channel * w.step[CHANNEL])
                    if of_tap & wanted:
                        break
                seen |= of_tap
                if in_every_tap:
                    in_every_tap[0] &= of_tap
                elif seen & wanted:
                    return seen
    return seen


cdef Pattern channel_pattern(const Plan* plan, char* weights, Pattern known, bint has_whole_source) noexcept nogil:
    # That of one output channel, whose first weight is given. Patterns up to the `known` one need not be found.
    cdef int in_every_tap = HAS_NONZERO
    cdef int seen = 0
    if max(known, plan.algorithm.tolerates) < ZERO_TAPS:
        seen = scan_weights(plan, weights, HAS_NONZERO, &in_every_tap)
    if not seen & HAS_NEGATIVE:
        seen = scan_weights(plan, weights, HAS_NEGATIVE, NULL)
    if not seen:
        return GENERAL  # every method makes exact zeros of it
    if has_whole_source and not scan_weights(plan, weights, HAS_FRACTION, NULL) & HAS_FRACTION:
        return WHOLE_NUMBERS
    return NONNEGATIVE if not seen & HAS_NEGATIVE else GENERAL if in_every_tap else ZERO_TAPS


cdef Pattern find_image_pattern(const Plan* plan) noexcept nogil:
    # The most demanding among the channels of y or dx, as far as the plan's algorithm minds.
    cdef const Geometry* shape = &plan.job.geometry
    cdef Pattern pattern = GENERAL
    cdef int64_t group, out
    cdef bint has_whole_source = looks_whole(&plan.source.array, shape, plan.pack.backward)
    cdef Pattern enough = WHOLE_NUMBERS if has_whole_source else NONNEGATIVE  # since no other can be found
    if plan.taps < LONG_FILTER_TAPS:  # only Fourier's method tells them apart
        enough = ZERO_TAPS
    for group in range(shape.groups):
        for out in range(plan.outs):
            __builtin_prefetch(plan.w.data + group * plan.w.step[GROUP]
                               + min(out + SAMPLES_AT_ONCE, plan.outs - 1) * plan.w.step[OUT])
            pattern = max(pattern, channel_pattern(
                plan, plan.w.data + group * plan.w.step[GROUP] + out * plan.w.step[OUT], pattern, has_whole_source))
            if pattern >= enough:
                return pattern
    cdef int64_t samples = <int64_t>min(plan.cycles / CYCLES_PER_SAMPLE, <double>MAX_INFINITY_SAMPLES)
    if max(pattern, plan.algorithm.tolerates) < INFINITIES and sample_has(
            HAS_INFINITY, 1, samples, &plan.source.array, shape, plan.pack.backward):
        return INFINITIES
    return MOSTLY_ZEROS if pattern == GENERAL and is_mostly_zeros(plan, plan.source, plan.pack.backward) else pattern


cdef Pattern find_dw_pattern(const Plan* plan) noexcept nogil:
    cdef const Job* job = plan.job
    if looks_whole(&job.dy.array, &job.geometry, True) and looks_whole(&job.x.array, &job.geometry, False):
        return WHOLE_NUMBERS
    return MOSTLY_ZEROS if is_mostly_zeros(plan, &job.x, False) or is_mostly_zeros(plan, &job.dy, True) else GENERAL


cdef bint is_dense_enough(const Plan* plan, const Strided* array, const int64_t* count,
                          const NormGrad* norm) noexcept nogil:
    # Whether a factor has too few zeros for skipping them to beat the integers. A fused unit forms its dy from `array`
    # through a `norm`. Only frozen statistics leave that any zeros: those of the array, and where a ReLU was flat.
    cdef double least = plan.tuning.integer_dw_min_share if plan.for_dw else plan.tuning.integer_min_share
    cdef bint is_masked = norm and norm.mask and norm.activation.kind != CONVGRAD_ACT_LEAKY_RELU
    cdef double most = min(max(plan.cycles / CYCLES_PER_SAMPLE, <double>ZERO_SAMPLES), <double>MAX_DENSITY_SAMPLES)
    cdef char* places[SAMPLES_AT_ONCE]
    cdef uint64_t state = 1, same_state = 1
    cdef int64_t samples = 0, nonzeros = 0
    cdef int64_t sample, bit
    if norm and not norm.frozen:
        return True
    while samples < most:
        for sample in range(<int64_t>SAMPLES_AT_ONCE):
            places[sample] = array.data + draw_offset(&state, array, count)
            __builtin_prefetch(places[sample])
        for sample in range(<int64_t>SAMPLES_AT_ONCE):
            bit = draw_offset(&same_state, &norm.conv, count) // norm.conv.itemsize if is_masked else 0
            if not is_masked or norm.mask[bit // 8] >> bit % 8 & 1:
                nonzeros += magnitude_flags(array, places[sample]) & HAS_NONZERO
        samples += SAMPLES_AT_ONCE
        if fabs(nonzeros - least * samples) > CLEAR_DEVIATIONS * sqrt(samples * least * (1 - least)):
            break
    return nonzeros >= least * samples


cdef bint has_dense_factors(const Plan* plan) noexcept nogil:
    cdef const Job* job = plan.job
    cdef int64_t count[AXES]
    cdef int axis
    measure_image(count, &job.geometry, plan.pack.backward)
    if not is_dense_enough(plan, &plan.source.array, count, plan.source.norm):
        return False
    if plan.for_dw:
        measure_image(count, &job.geometry, True)
        return is_dense_enough(plan, &job.dy.array, count, job.dy.norm)
    count[OUT] = plan.outs
    for axis in range(3):
        count[DEPTH + axis] = job.geometry.axis[axis].kernel
    return is_dense_enough(plan, &plan.w, count, NULL)


cdef bint values_suit_integers(const Plan* plan) noexcept nogil:
    return has_dense_factors(plan) and (find_dw_pattern if plan.for_dw else find_image_pattern)(plan) == GENERAL
