"""The microkernel for VDPBF16PS, which adds two products of bfloat16 to each float32 lane.

Element i of the summed axis is paired with element i + ceil(length / 2), and one that has no partner with 0. Both
halves are packed as float32, as for any microkernel, and then joined in place. So a pair takes the room of one real,
and every layout and table stays as it is. For five input channels:

    first half     c0       c1       c2
    second half    c3       c4       0
    joined         c0|c3    c1|c4    c2|0
"""

from libc.stdint cimport int64_t
from libc.string cimport memset

from convgrad._core.problem cimport BFLOAT16
from convgrad._cpu.conv.direct.packs cimport pack_pitch
from convgrad._cpu.conv.direct.state cimport Variant, direct_of, in_slice, summed_length
from convgrad._cpu.conv.plan cimport Plan
from convgrad._cpu.kernels.simd cimport WRITE, Microkernel
from convgrad._cpu.runtime.integers cimport ceil_div
from convgrad._cpu.runtime.processor cimport dot_microkernel
from convgrad._cpu.runtime.tuning cimport FMAS_PER_CYCLE
from convgrad._cpu.tensor.pack cimport Pack, PackState, fill_pack
from convgrad._cpu.tensor.prologue cimport Source
from convgrad._cpu.tensor.strided cimport CHANNEL, GROUP, OUT, PACK, Box, Strided, array_at, array_in, move, volume_of

cdef enum:
    PAIR = 2


cdef const Microkernel* find_microkernel(const Plan* plan, const Variant* variant) noexcept nogil:
    # It broadcasts one factor. And the fused unit's dy, which is computed as it is packed, is wider than bfloat16.
    if plan.job.kind != BFLOAT16 or variant.lane_axis == GROUP or variant.sums_lanes or plan.job.dy.norm:
        return NULL
    return dot_microkernel()


cdef double estimate(const Plan* plan) noexcept nogil:
    return <double>ceil_div(summed_length(plan), PAIR) / summed_length(plan) / FMAS_PER_CYCLE


cdef void pack_image(const Plan* plan, const Pack* pack, const Source* source, const Box* box, char* buffer,
                     PackState* states) noexcept nogil:
    cdef Box partner = in_slice(plan, box, 1)
    cdef char* second = buffer + pack_pitch(pack)
    fill_pack(plan.simd, pack, source, box, buffer, &states[0])
    if volume_of(partner.count) < volume_of(box.count):
        memset(second, 0, pack.size)
        states[1].known = False
    if volume_of(partner.count) > 0:
        fill_pack(plan.simd, pack, source, &partner, second, &states[1])
    direct_of(plan).gemm.microkernel.pair(buffer, second, pack.size // sizeof(float))


cdef void pack_weights(const Plan* plan, const Box* box, const Strided* packed, int64_t runs,
                       char* spare) noexcept nogil:
    cdef int64_t run_bytes = box.count[CHANNEL] * packed.step[CHANNEL]
    cdef Box partner = in_slice(plan, box, 1)
    cdef Strided w = array_at(&plan.w, box.start)
    cdef Strided second = array_in(packed, spare)
    cdef int64_t run
    move(plan.simd, &w, packed, box.count, PACK, WRITE)
    if runs > 1:
        second.step[OUT] = run_bytes
    memset(spare, 0, runs * run_bytes)
    w = array_at(&plan.w, partner.start)
    move(plan.simd, &w, &second, partner.count, PACK, WRITE)
    for run in range(runs):
        direct_of(plan).gemm.microkernel.pair(packed.data + run * packed.step[OUT], spare + run * run_bytes,
                                              run_bytes // sizeof(float))


BFLOAT16_DOT = GemmConfig(name=b"bfloat16 dot", kr=PAIR, find_microkernel=find_microkernel, estimate=estimate,
                          pack_image=pack_image, pack_weights=pack_weights)
