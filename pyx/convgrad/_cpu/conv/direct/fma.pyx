"""The usual microkernel: fused multiply-adds of reals. Packing widens 16-bit operands to float32."""

from libc.stdint cimport int64_t

from convgrad._cpu.conv.direct.state cimport Variant
from convgrad._cpu.conv.plan cimport Plan
from convgrad._cpu.kernels.simd cimport WRITE, Microkernel
from convgrad._cpu.runtime.tuning cimport FMAS_PER_CYCLE
from convgrad._cpu.tensor.pack cimport Pack, PackState, fill_pack
from convgrad._cpu.tensor.prologue cimport Source
from convgrad._cpu.tensor.strided cimport GROUP, PACK, Box, Strided, array_at, move


cdef const Microkernel* find_microkernel(const Plan* plan, const Variant* variant) noexcept nogil:
    if variant.sums_lanes:
        return plan.simd.inner
    # Groups share no operand, so with groups in the lanes both factors are vectors. Otherwise one is broadcast.
    return plan.simd.lanewise if variant.lane_axis == GROUP else plan.simd.broadcast


cdef double estimate(const Plan* plan) noexcept nogil:
    return 1.0 / FMAS_PER_CYCLE


cdef void pack_image(const Plan* plan, const Pack* pack, const Source* source, const Box* box, char* buffer,
                     PackState* states) noexcept nogil:
    fill_pack(plan.simd, pack, source, box, buffer, states)


cdef void pack_weights(const Plan* plan, const Box* box, const Strided* packed, int64_t runs,
                       char* spare) noexcept nogil:
    cdef Strided w = array_at(&plan.w, box.start)
    move(plan.simd, &w, packed, box.count, PACK, WRITE)


FMA = GemmConfig(name=NULL, kr=1, find_microkernel=find_microkernel, estimate=estimate, pack_image=pack_image,
                 pack_weights=pack_weights)
