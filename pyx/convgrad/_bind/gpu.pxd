from libc.stdint cimport int64_t

from convgrad._core.problem cimport Geometry, Image, NormProblem, UnitConv, View


# `array` is the DeviceArray that was checked. What is not present gives None.
cdef object view_from(const char* data, object array, int rank, const int64_t* shape, const int64_t* step)
cdef object image_of(const Image* image, object array)
cdef object view_of(const View* view, object array)
cdef object vector_of(object array)
cdef object geometry_of(const Geometry* checked)

# A PlanExecution of _gpu/runtime/calls.pyx.
cdef object gpu_call(object options, object read, object written)

# Runs a unit or `normalize`. `given` has the objects with the fields of its branches.
# `options` are as for a PlanExecution.
cdef run_norm_on_gpu(const NormProblem* problem, const UnitConv* convs, options, tuple given, z, y, dz, mask,
                     bint backward)
