/* What the kernels use of Paddle's library. Paddle's own headers need C++, so these are declared again, under Paddle's
 * names, and found at run time. A test holds every constant, signature and layout to those headers. */
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct PD_Tensor PD_Tensor;
typedef struct PD_DeviceContext PD_DeviceContext;
typedef struct PD_KernelContext PD_KernelContext;

typedef struct {
    size_t size;
    void *data;
} PD_List;

enum { PD_INT32 = 8, PD_FLOAT32 = 11, PD_FLOAT64 = 12 };
enum { PD_ALL_LAYOUT = 0 };
enum { PD_INVALID_ARGUMENT = 1, PD_NOT_FOUND = 2, PD_RESOURCE_EXHAUSTED = 5 };
enum { PD_MAX_RANK = 9 };

enum {
    PD_ARG_TYPE_TENSOR = 1,
    PD_ARG_TYPE_BOOL = 2,
    PD_ARG_TYPE_FLOAT32 = 5,
    PD_ARG_TYPE_INT32 = 7,
    PD_ARG_TYPE_STRING = 9,
    PD_ARG_TYPE_INT_ARRAY = 11,
    PD_ARG_TYPE_LIST_INT32 = 16,
    PD_ARG_TYPE_OPTIONAL_TENSOR = 24
};

/* The custom-kernel C API. An `int *` at the end is for a status, and may be NULL. */
#define PADDLE_C_FUNCTIONS(F)                                                                                          \
    F(void, PD_RegisterPhiKernel, const char *name, const char *backend, int dtype, int layout, size_t inputs,         \
      int *input_types, size_t attributes, int *attribute_types, size_t outputs, int *output_types,                    \
      void *adjust_arguments, void *graph_entry, void *eager_entry)                                                    \
    F(PD_DeviceContext *, PD_KernelContextGetDeviceContext, PD_KernelContext *)                                        \
    F(PD_Tensor *, PD_KernelContextInputAt, PD_KernelContext *, size_t)                                                \
    F(PD_Tensor *, PD_KernelContextOutputAt, PD_KernelContext *, size_t)                                               \
    F(bool, PD_KernelContextBoolAttrAt, PD_KernelContext *, size_t)                                                    \
    F(int32_t, PD_KernelContextInt32AttrAt, PD_KernelContext *, size_t)                                                \
    F(float, PD_KernelContextFloatAttrAt, PD_KernelContext *, size_t)                                                  \
    F(char *, PD_KernelContextStringAttrAt, PD_KernelContext *, size_t)                                                \
    F(PD_List, PD_KernelContextListInt32AttrAt, PD_KernelContext *, size_t)                                            \
    F(PD_Tensor *, PD_OptionalTensorGetPointer, PD_Tensor *)                                                           \
    F(const char *, PD_StringAttr, void *)                                                                             \
    F(PD_List, PD_ListInt32Attr, void *)                                                                               \
    F(bool, PD_TensorIsInitialized, const PD_Tensor *, int *)                                                          \
    F(int, PD_TensorGetPDDataType, const PD_Tensor *, int *)                                                           \
    F(void *, PD_TensorGetDataPointer, const PD_Tensor *, int *)                                                       \
    F(int64_t, PD_TensorGetNumDims, const PD_Tensor *, int *)                                                          \
    F(int64_t, PD_TensorGetDim, const PD_Tensor *, size_t, int *)                                                      \
    F(void, PD_TensorSetDims, PD_Tensor *, int64_t, const int64_t *, int *)                                            \
    F(void *, PD_DeviceContextAllocateTensor, const PD_DeviceContext *, PD_Tensor *, size_t, int, int *)

/* The C API has no way to fail, and of C++'s exceptions only Paddle's own reach Python. So a kernel fails as
 * `throw common::enforce::EnforceNotMet(summary, file, line)` would, by the steps that a C++ compiler makes of that. */
enum { PD_EXCEPTION_BYTES = 256 }; /* at least sizeof(EnforceNotMet) */

typedef struct { /* common::ErrorSummary, whose message is a std::string of libstdc++ */
    int code;
    const char *message;
    size_t length, capacity, unused;
} PD_ErrorSummary;

typedef struct {
#define AS_FIELD(result, name, ...) result (*name)(__VA_ARGS__);
    PADDLE_C_FUNCTIONS(AS_FIELD)
    void *(*allocate_exception)(size_t);
    void (*construct_exception)(void *exception, const PD_ErrorSummary *, const char *file, int line);
    void (*throw_exception)(void *exception, void *type, void *destroy);
    void *exception_type, *destroy_exception;
} PaddleApi;

typedef struct {
    const char *name;
    size_t offset; /* of its address in a PaddleApi */
} PaddleSymbol;

static const PaddleSymbol PADDLE_SYMBOLS[] = {
    {"__cxa_allocate_exception", offsetof(PaddleApi, allocate_exception)},
    {"_ZN6common7enforce13EnforceNotMetC1ERKNS_12ErrorSummaryEPKci", offsetof(PaddleApi, construct_exception)},
    {"__cxa_throw", offsetof(PaddleApi, throw_exception)},
    {"_ZTIN6common7enforce13EnforceNotMetE", offsetof(PaddleApi, exception_type)},
    {"_ZN6common7enforce13EnforceNotMetD1Ev", offsetof(PaddleApi, destroy_exception)},
#define AS_SYMBOL(result, name, ...) {#name, offsetof(PaddleApi, name)},
    PADDLE_C_FUNCTIONS(AS_SYMBOL)};

enum { PADDLE_SYMBOL_COUNT = sizeof PADDLE_SYMBOLS / sizeof *PADDLE_SYMBOLS };
