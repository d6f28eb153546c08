"""The parts of a checked problem, as the GPU's launchers take them. Nothing of `_gpu` is imported before its use."""

from libc.stdint cimport uintptr_t


cdef object views  # imported once, as a call makes many views


cdef object view_from(const char* data, object array, int rank, const int64_t* shape, const int64_t* step):
    global views
    if views is None:
        from convgrad._gpu.runtime import views
    cdef int64_t itemsize = array.dtype.itemsize
    lengths = tuple([shape[axis] for axis in range(rank)])
    return views.View(<uintptr_t>data, array.dtype, lengths, tuple([step[axis] // itemsize for axis in range(rank)]))


cdef object image_of(const Image* image, object array):
    return view_from(image.data, array, 5, image.shape, image.step) if image.present else None


cdef object view_of(const View* view, object array):
    return view_from(view.data, array, view.rank, view.shape, view.step) if view.present else None


cdef object vector_of(object array):
    return None if array is None else array._view()


cdef object geometry_of(const Geometry* checked):
    from convgrad._gpu.runtime import geometry
    axes = [geometry.WindowAxis(**<dict>checked.axis[axis]) for axis in range(3)]
    return geometry.Geometry(checked.groups, tuple(axes))


cdef object launching(object read, object written):
    from convgrad._gpu import array
    return array.launching(read, written)
