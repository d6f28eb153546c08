/* convgrad: the types that describe a call. Valid C99 and C++. */
#ifndef CONVGRAD_H
#define CONVGRAD_H

#include <stddef.h>
#include <stdint.h>

typedef enum convgrad_status {
    CONVGRAD_OK = 0,
    CONVGRAD_VALUE_ERROR = 1,
    CONVGRAD_TYPE_ERROR = 2,
    CONVGRAD_INDEX_ERROR = 3,
    CONVGRAD_MEMORY_ERROR = 4,
    CONVGRAD_CANCELLED = 5
} convgrad_status;

#define CONVGRAD_MESSAGE_BYTES 512

/* The resources of one call. A zeroed struct with `size` set asks for the defaults. */
typedef struct convgrad_context {
    size_t size;     /* sizeof(convgrad_context) */
    int32_t threads; /* 0: the default */
    /* Working memory, or NULL for convgrad's own. */
    void *scratch;
    size_t scratch_bytes;
    /* Called on the calling thread about every 50 ms, or NULL. Non-zero cancels the call. */
    int (*poll)(void *poll_argument);
    void *poll_argument;
    char message[CONVGRAD_MESSAGE_BYTES]; /* why the call failed */
} convgrad_context;

/* ---- Tensors. These structs have the layout of DLPack's, so a DLTensor* can be cast. ---- */

enum { CONVGRAD_DEVICE_CPU = 1, CONVGRAD_DEVICE_CUDA = 2, CONVGRAD_DEVICE_CUDA_HOST = 3 };

enum {
    CONVGRAD_INT = 0,
    CONVGRAD_UINT = 1,
    CONVGRAD_FLOAT = 2,
    CONVGRAD_OPAQUE = 3,
    CONVGRAD_BFLOAT = 4,
    CONVGRAD_COMPLEX = 5,
    CONVGRAD_BOOL = 6
};

typedef struct convgrad_device {
    int32_t device_type;
    int32_t device_id;
} convgrad_device;

/* An element has bits * lanes / 8 bytes: 1, 2, 4, 8, 16 or 32. float32 is {CONVGRAD_FLOAT, 32, 1}. */
typedef struct convgrad_dtype {
    uint8_t code;
    uint8_t bits;
    uint16_t lanes;
} convgrad_dtype;

#define CONVGRAD_MAX_RANK 64

typedef struct convgrad_tensor {
    void *data; /* may be NULL where there are no elements, or only the shape is needed */
    convgrad_device device;
    int32_t ndim;
    convgrad_dtype dtype;
    int64_t *shape;
    int64_t *strides; /* in elements; NULL for C order */
    uint64_t byte_offset;
} convgrad_tensor;

/* The answer to a result-shape query. */
typedef struct convgrad_shape {
    int32_t ndim;
    int64_t shape[8];
} convgrad_shape;

/* ---- Options. `size` is the struct's sizeof, so that fields can be appended later. ---- */

enum { CONVGRAD_CHANNELS_FIRST = 0, CONVGRAD_CHANNELS_LAST = 1 };
enum { CONVGRAD_ALGORITHM_AUTO = 0, CONVGRAD_ALGORITHM_DIRECT = 1 };
enum { CONVGRAD_PRELU_AUTO = 0, CONVGRAD_PRELU_ALL = 1, CONVGRAD_PRELU_CHANNEL = 2, CONVGRAD_PRELU_ELEMENT = 3 };
enum { CONVGRAD_UNIT_TRAIN = 0, CONVGRAD_UNIT_FROZEN = 1, CONVGRAD_UNIT_INFER = 2 };

/* How a kernel moves over an image. With n spatial axes, the first n entries of each array count. */
typedef struct convgrad_window {
    int64_t stride[3];
    int64_t dilation[3];
    int64_t before[3]; /* padding */
    int64_t after[3];
    int32_t same; /* non-zero: pad for ceil(size / stride) outputs, and ignore `before` and `after` */
} convgrad_window;

typedef struct convgrad_conv_options {
    size_t size;
    convgrad_window window;
    int64_t groups;
    int32_t layout;
    int32_t algorithm;
    int32_t accumulate;
} convgrad_conv_options;

typedef struct convgrad_columns_options {
    size_t size;
    convgrad_window window;
    int32_t axes; /* how many are spatial: 1, 2 or 3 */
    int32_t layout;
    int32_t accumulate; /* col2vol only */
} convgrad_columns_options;

/* dx[start + i * step] = dy[i] along each axis. dy has dx's rank, and so gives the extents. */
typedef struct convgrad_slice_options {
    size_t size;
    const int64_t *start; /* one per axis; negative ones do not wrap */
    const int64_t *step;  /* one per axis, of either sign */
    int32_t accumulate;
} convgrad_slice_options;

typedef struct convgrad_prelu_options {
    size_t size;
    int32_t mode;
    int32_t layout;
    int32_t accumulate; /* gradient only */
} convgrad_prelu_options;

/* A convolution and its batch norm: the fused unit's main path, or its shortcut, whose x is z. */
typedef struct convgrad_branch {
    size_t size;
    convgrad_window window;
    int64_t groups;
    const convgrad_tensor *x, *w, *scale;
    /* Forward only. Training updates the running statistics. */
    const convgrad_tensor *bias, *running_mean, *running_var;
    /* The saved state: written going forward, read going backward, ignored in inference. `conv` is
       dense, with its channels either first or last in memory, alike in both branches. */
    const convgrad_tensor *conv, *mean, *invstd;
    /* Backward only; NULL for a gradient that is not wanted. */
    const convgrad_tensor *dx, *dw, *dscale, *dbias;
} convgrad_branch;

typedef struct convgrad_unit_options {
    size_t size;
    double momentum;
    double eps;
    int32_t mode;
    int32_t relu;
    int32_t layout;
    int32_t algorithm;
    int32_t accumulate; /* gradient only */
} convgrad_unit_options;

#endif
