"""PReLU and its gradient."""

from libc.string cimport strcmp

from convgrad.capi cimport (
    CONVGRAD_PRELU_ALL, CONVGRAD_PRELU_CHANNEL, CONVGRAD_PRELU_ELEMENT, convgrad_default_prelu_options,
    convgrad_prelu_options,
)
from convgrad.paddle._call cimport (
    ALPHA, DALPHA, DX, DY, MODE, X, Y, allocate, argument, decline, read, read_plain_layout,
)


cdef convgrad_prelu_options read_options(Call* call) noexcept nogil:
    cdef convgrad_prelu_options options = convgrad_default_prelu_options()
    cdef const char* mode = argument(call, MODE).text
    if strcmp(mode, "channel") == 0:
        options.mode, options.layout = CONVGRAD_PRELU_CHANNEL, read_plain_layout(call)
    elif strcmp(mode, "element") == 0:
        options.mode = CONVGRAD_PRELU_ELEMENT
    elif strcmp(mode, "all") == 0:
        options.mode = CONVGRAD_PRELU_ALL
    else:
        decline(call, "the mode is not one of Paddle's")
    return options


cdef void run_prelu(Call* call) noexcept nogil:
    x, alpha = read(call, X), read(call, ALPHA)
    cdef convgrad_prelu_options options = read_options(call)
    y = allocate(call, Y)
    if not call.status:
        call.status = call.api.prelu(&call.context, x, alpha, y, &options)


cdef void run_prelu_grad(Call* call) noexcept nogil:
    x, alpha, dy = read(call, X), read(call, ALPHA), read(call, DY)
    cdef convgrad_prelu_options options = read_options(call)
    dx, dalpha = allocate(call, DX), allocate(call, DALPHA)
    if not call.status and (dx or dalpha):
        call.status = call.api.prelu_grad(&call.context, x, alpha, dy, dx, dalpha, &options)
