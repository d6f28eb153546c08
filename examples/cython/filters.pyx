# cython: language_level=3
"""Applies a convolution several times over, without taking the GIL in between."""

from cpython.buffer cimport PyBUF_RECORDS_RO, PyBuffer_Release, PyObject_GetBuffer

from convgrad cimport capi


cdef const capi.convgrad_api* api = capi.convgrad_import()


cdef class Tensor:
    """Holds an object's buffer for as long as convgrad may look at it."""

    cdef Py_buffer view
    cdef capi.convgrad_buffer described

    def __cinit__(self, array, bint writable):
        cdef capi.convgrad_context context = capi.convgrad_default_context()
        PyObject_GetBuffer(array, &self.view, PyBUF_RECORDS_RO)
        if api.describe_buffer(&context, &self.view, writable, &self.described):
            raise ValueError(context.message.decode())

    def __dealloc__(self):
        PyBuffer_Release(&self.view)


def diffuse(image, w, spare, int rounds):
    """Replaces `image` by its convolution with `w`, twice a round. `spare` is another array of its shape."""
    cdef Tensor first = Tensor(image, True), second = Tensor(spare, True), kernel = Tensor(w, False)
    cdef const capi.convgrad_tensor* images[2]
    cdef capi.convgrad_context context = capi.convgrad_default_context()
    cdef capi.convgrad_conv_options options = capi.convgrad_default_conv_options()
    cdef int step
    images[:] = [&first.described.tensor, &second.described.tensor]
    options.window.same = True
    with nogil:
        for step in range(2 * rounds):
            if api.conv(&context, images[step % 2], &kernel.described.tensor, NULL, images[1 - step % 2], &options):
                with gil:
                    raise ValueError(context.message.decode())
