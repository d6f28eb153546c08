"""A call's status, and the message that explains it."""

from libc.math cimport isfinite
from libc.stdio cimport snprintf
from libc.string cimport memcpy

from convgrad.capi cimport (
    CONVGRAD_ACT_PRELU, CONVGRAD_BFLOAT, CONVGRAD_BOOL, CONVGRAD_COMPLEX, CONVGRAD_FLOAT, CONVGRAD_INT,
    CONVGRAD_MESSAGE_BYTES, CONVGRAD_OK, CONVGRAD_UINT, CONVGRAD_VALUE_ERROR, convgrad_default_context,
)


cdef extern from "<stdarg.h>" nogil:
    ctypedef struct va_list:
        pass
    void va_start(va_list arguments, const char* last_named)
    void va_end(va_list arguments)

cdef extern from "<stdio.h>" nogil:
    int vsnprintf(char* text, size_t size, const char* format, va_list arguments)

cdef enum:
    LONGEST_ENTRY = 32  # ", ", an int64, and room to close the shape


cdef Verdict* open_verdict(Verdict* verdict, convgrad_context* context, int32_t device) noexcept nogil:
    verdict.status, verdict.device, verdict.context = CONVGRAD_OK, device, convgrad_default_context()
    if context != NULL:
        read_struct(verdict, "context", context, &verdict.context, sizeof(verdict.context))
    verdict.caller = context
    if verdict.status:
        return verdict
    context = &verdict.context
    context.message[0] = 0
    context.scratch_needed = 0
    if context.threads < 0:
        refuse(verdict, CONVGRAD_VALUE_ERROR, "context.threads is %d; expected 0 or more", context.threads)
    if context.scratch == NULL and context.scratch_bytes != 0:
        refuse(verdict, CONVGRAD_VALUE_ERROR, "context.scratch is NULL; expected %zu bytes", context.scratch_bytes)
    return verdict


cdef convgrad_status close_verdict(Verdict* verdict, convgrad_status status) noexcept nogil:
    cdef convgrad_context* caller = verdict.caller
    cdef size_t message_end = verdict.context.message + CONVGRAD_MESSAGE_BYTES - <char*>&verdict.context
    if caller == NULL:
        return status
    if caller.size == sizeof(convgrad_context):
        caller[0] = verdict.context
    elif caller.size >= message_end:  # it is refused for its size, but has the room to be told so
        memcpy(caller.message, verdict.context.message, CONVGRAD_MESSAGE_BYTES)
    return status


cdef void refuse(Verdict* verdict, convgrad_status status, const char* format, ...) noexcept nogil:
    cdef va_list arguments
    if verdict.status != CONVGRAD_OK:
        return
    verdict.status = status
    va_start(arguments, format)
    vsnprintf(verdict.context.message, CONVGRAD_MESSAGE_BYTES, format, arguments)
    va_end(arguments)


cdef void read_struct(Verdict* verdict, const char* name, const void* given, void* copy, size_t size) noexcept nogil:
    if given == NULL:
        refuse(verdict, CONVGRAD_VALUE_ERROR, "%s is NULL; expected a struct", name)
    elif (<const size_t*>given)[0] != size:
        refuse(verdict, CONVGRAD_VALUE_ERROR,
               "%s.size is %zu; expected %zu: recompile with the convgrad.h of the installed package",
               name, (<const size_t*>given)[0], size)
    else:
        memcpy(copy, given, size)


cdef void expect_choice(Verdict* verdict, const char* name, int64_t choice, int64_t last) noexcept nogil:
    if not 0 <= choice <= last:
        refuse(verdict, CONVGRAD_VALUE_ERROR, "%s is %lld; expected 0 to %lld", name, choice, last)


cdef void expect_activation(Verdict* verdict, int64_t activation, double slope) noexcept nogil:
    expect_choice(verdict, "activation", activation, CONVGRAD_ACT_PRELU)
    if not isfinite(slope):
        refuse(verdict, CONVGRAD_VALUE_ERROR, "slope is %g; expected a finite number", slope)


cdef Text shape_text(int rank, const int64_t* shape) noexcept nogil:
    """Writes a shape as Python does, cut short if it is very long."""
    cdef Text text
    cdef size_t used = snprintf(text.chars, sizeof(text.chars), "(")
    cdef const char* ending = b",)" if rank == 1 else b")"
    cdef int axis
    for axis in range(rank):
        if used + LONGEST_ENTRY > sizeof(text.chars):
            ending = ", ...)"
            break
        if axis > 0:
            used += snprintf(text.chars + used, sizeof(text.chars) - used, ", ")
        used += snprintf(text.chars + used, sizeof(text.chars) - used, "%lld", <long long>shape[axis])
    snprintf(text.chars + used, sizeof(text.chars) - used, "%s", ending)
    return text


cdef Text dtype_text(convgrad_dtype dtype) noexcept nogil:
    cdef Text text
    cdef const char* family = "opaque"
    if dtype.code == CONVGRAD_INT:
        family = "int"
    elif dtype.code == CONVGRAD_UINT:
        family = "uint"
    elif dtype.code == CONVGRAD_FLOAT:
        family = "float"
    elif dtype.code == CONVGRAD_BFLOAT:
        family = "bfloat"
    elif dtype.code == CONVGRAD_COMPLEX:
        family = "complex"
    if dtype.lanes != 1:
        snprintf(text.chars, sizeof(text.chars), "%s%dx%d", family, <int>dtype.bits, <int>dtype.lanes)
    elif dtype.code == CONVGRAD_BOOL:
        snprintf(text.chars, sizeof(text.chars), "bool")
    else:
        snprintf(text.chars, sizeof(text.chars), "%s%d", family, <int>dtype.bits)
    return text
