from convgrad._core.problem cimport Geometry, Kind, Vector
from convgrad._cpu.conv.epilogue cimport Sink
from convgrad._cpu.kernels.leaves cimport Leaves
from convgrad._cpu.tensor.prologue cimport Source
from convgrad._cpu.tensor.strided cimport Strided


# The operands of one convolution or of its gradients.
cdef struct Job:
    Geometry geometry
    const Leaves* leaves
    Kind kind
    bint backward  # the image result is dx, not y
    bint wants_image, wants_dw
    bint direct_only, accumulate
    Source x, dy
    Strided w, dw
    Sink sink
    Vector dbias
