from convgrad._cpu.conv.plan cimport Plan, Worker
from convgrad._cpu.tensor.strided cimport Box


# Plans dx into `dx_plan`, and hangs that on the plan of dw, unless the layer or the algorithm for dx does not suit.
cdef void try_to_fuse_dx(Plan* plan, Plan* dx_plan) noexcept nogil
cdef void make_fused_dx(const Plan* plan, Worker* dx_worker, const Box* dy_box) noexcept nogil
cdef Box across_stride(const Plan* plan, const Box* box, bint to_x) noexcept nogil
