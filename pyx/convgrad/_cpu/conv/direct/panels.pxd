from libc.stdint cimport int64_t

from convgrad._cpu.conv.direct.state cimport PackedPhase
from convgrad._cpu.conv.direct.terms cimport PhaseProduct
from convgrad._cpu.conv.plan cimport Plan, Worker
from convgrad._cpu.tensor.strided cimport Box, Order, Strided


# These are the hooks of a Variant.
cdef void lay_out_panel(Plan* plan) noexcept nogil
cdef int64_t plan_pixel_rows(Plan* plan, const int64_t* extent) noexcept nogil
cdef void pack_panel(const Plan* plan, const Box* box, const Strided* packed, char* local) noexcept nogil
# Parts of the estimates, for dw too.
cdef double panel_overhead(const Plan* plan, double vectors) noexcept nogil
cdef double source_cycles(const Plan* plan, Order order, int64_t groups) noexcept nogil
# Adds a phase with pixels for the rows of the GEMM, strip by strip.
cdef void add_strips(Worker* worker, const PackedPhase* packed, PhaseProduct product) noexcept nogil
cdef void add_phase_by_panels(Worker* worker, const PackedPhase* packed) noexcept nogil
