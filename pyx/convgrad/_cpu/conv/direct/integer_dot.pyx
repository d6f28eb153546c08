"""Products of 16-bit integers, for algorithm="fast": when they are allowed, and when they pay.

The operands are packed as reals, just as for FMAs. ../integer_gemm.pyx then takes each GEMM as a whole, and quantises
it. That costs a few cycles for each vector of either factor, so both sides of the product have to be long.
"""

from libc.math cimport INFINITY

from convgrad._cpu.conv.direct.fma cimport FMA
from convgrad._cpu.conv.direct.state cimport Variant
from convgrad._cpu.conv.job cimport FEWER_DIGITS
from convgrad._cpu.conv.plan cimport Plan, output_pixels
from convgrad._cpu.conv.roofline cimport phases_of, summed_pixels, terms_per_result
from convgrad._cpu.kernels.simd cimport MAX_QUANTIZED_TERMS, Microkernel
from convgrad._cpu.runtime.processor cimport integer_microkernel
from convgrad._cpu.runtime.tuning cimport FMAS_PER_CYCLE, Tuning

cdef bint is_always_taken = False


cdef const Microkernel* find_microkernel(const Plan* plan, const Variant* variant) noexcept nogil:
    # That of the reals, which the packs are laid out for, and which sums what cannot be quantised.
    if (plan.least_accuracy == FEWER_DIGITS and plan.simd.quantize_rows and integer_microkernel()
            and variant.suits_integers and variant.suits_integers(plan)):
        return plan.simd.broadcast
    return NULL


cdef double estimate(const Plan* plan) noexcept nogil:
    cdef const Tuning* tuning = plan.tuning
    cdef bint backward = plan.pack.backward
    cdef double outs = min(plan.outs, tuning.direct_chunk_channels)
    cdef double pixels = summed_pixels(plan, backward) / (phases_of(&plan.job.geometry) if backward else 1)
    cdef double rows = min(<double>plan.ins * plan.taps if plan.for_dw else pixels, <double>tuning.integer_block_pixels)
    cdef double terms = min(output_pixels(plan) if plan.for_dw else terms_per_result(plan), <double>MAX_QUANTIZED_TERMS)
    if is_always_taken:
        return 0
    if rows * terms == 0:
        return INFINITY
    cdef double cycles = (1 / (FMAS_PER_CYCLE * tuning.integer_speed) + tuning.quantizing_cycles * (1 / outs + 1 / rows)
                          + tuning.stepping_cycles / terms)
    return cycles if cycles <= tuning.integer_share / FMAS_PER_CYCLE else INFINITY


def force(is_forced):
    """For tests: under algorithm="fast" the whole process takes integers wherever it can, whether or not they pay,
    until False. No call may be running."""
    global is_always_taken
    is_always_taken = is_forced


INTEGER_DOT = FMA
INTEGER_DOT.name, INTEGER_DOT.find_microkernel, INTEGER_DOT.estimate = b"int16 dot", find_microkernel, estimate
