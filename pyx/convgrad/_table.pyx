"""The function table of convgrad.h, which C finds as the capsule `convgrad._C_API`."""

from cpython.pycapsule cimport PyCapsule_New

from convgrad cimport _entry as entry
from convgrad._core.buffer cimport describe_buffer
from convgrad._core.columns cimport col2vol_shape, vol2col_shape
from convgrad._core.conv cimport conv_shape, conv_transpose_shape
from convgrad.capi cimport CONVGRAD_API_CAPSULE, CONVGRAD_API_VERSION, convgrad_api


cdef convgrad_api table = convgrad_api(
    version=CONVGRAD_API_VERSION,
    conv=entry.conv,
    conv_transpose=entry.conv_transpose,
    conv_grad=entry.conv_grad,
    vol2col=entry.vol2col,
    col2vol=entry.col2vol,
    slice_grad=entry.slice_grad,
    prelu=entry.prelu,
    prelu_grad=entry.prelu_grad,
    resnet_unit=entry.resnet_unit,
    resnet_unit_grad=entry.resnet_unit_grad,
    conv_shape=conv_shape,
    conv_transpose_shape=conv_transpose_shape,
    vol2col_shape=vol2col_shape,
    col2vol_shape=col2vol_shape,
    describe_buffer=describe_buffer,
)

capsule = PyCapsule_New(&table, CONVGRAD_API_CAPSULE, NULL)
