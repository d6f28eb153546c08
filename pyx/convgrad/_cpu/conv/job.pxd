from convgrad._core.problem cimport Geometry, Kind, Vector
from convgrad._cpu.conv.epilogue cimport Output
from convgrad._cpu.kernels.simd cimport Simd
from convgrad._cpu.tensor.prologue cimport Source
from convgrad._cpu.tensor.strided cimport Strided


# What operands may be like, from the least demanding on. Each of the last three has a rule in docs/accuracy.md.
cdef enum Pattern:
    GENERAL
    INFINITIES  # many cells are infinite, or nearly so, and the results that read them have to be summed plainly
    ZERO_TAPS  # all weights of some tap are 0
    NONNEGATIVE  # no weight is negative
    WHOLE_NUMBERS  # in both operands

# A pass is planned several times. An algorithm whose estimate is a long search keeps its findings here. It starts as 0.
cdef struct EstimateCache:
    double room[48]

# The operands of one convolution or of its gradients.
cdef struct Job:
    Geometry geometry
    const Simd* simd
    Kind kind
    bint backward  # the image result is dx, not y
    bint wants_image, wants_dw
    bint direct_only, accumulate
    Pattern image_pattern, dw_pattern
    # If not 0, the error that each entry of the image may have, as a share of its own value. For a long filter only.
    double relative_tolerance
    EstimateCache* estimate_caches  # for the image's pass, and for dw's
    Source x, dy
    Strided w, dw
    Output output
    Vector dbias
