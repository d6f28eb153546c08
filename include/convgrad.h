/* convgrad's C interface: one table of functions, taken from the installed Python package.
 *
 * Valid C99 and C++, with nothing to link. Include it after Python.h to get convgrad_import().
 *
 * A struct that starts with `size` must have the sizeof that the installed package was built with. Any other is
 * refused, with a message that says to recompile. So a release that changes such a struct also makes it larger. The
 * table grows only at its end, and the other structs never change. */
#ifndef CONVGRAD_H
#define CONVGRAD_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Goes up whenever the table or a struct changes. */
#define CONVGRAD_API_VERSION 5
#define CONVGRAD_API_CAPSULE "convgrad._C_API"

typedef enum convgrad_status {
    CONVGRAD_OK = 0,
    CONVGRAD_VALUE_ERROR = 1,
    CONVGRAD_TYPE_ERROR = 2,
    CONVGRAD_INDEX_ERROR = 3,
    CONVGRAD_MEMORY_ERROR = 4,
    CONVGRAD_CANCELLED = 5
} convgrad_status;

#define CONVGRAD_MESSAGE_BYTES 512

/* The resources of one call, and its report. Calls that run at the same time need one each. */
typedef struct convgrad_context {
    size_t size;     /* sizeof(convgrad_context) */
    int32_t threads; /* 0: the default, shared with the other calls that are running */
    /* Non-zero: check the arguments, set `scratch_needed` and stop. The tensors' data may then be NULL. */
    int32_t dry_run;
    /* Working memory at any alignment, or NULL for convgrad's own. */
    void *scratch;
    size_t scratch_bytes;
    size_t scratch_needed; /* set by the call */
    /* Called on the calling thread about every 50 ms, or NULL. Non-zero cancels the call. */
    int (*poll)(void *poll_argument);
    void *poll_argument;
    char message[CONVGRAD_MESSAGE_BYTES]; /* why the call failed */
    /* Your own threads in place of OpenMP's, or NULL. It has task(data) run once on another thread
       and returns 0, or returns non-zero and does not. The task may start at any time, even after the call has
       ended: a call waits only for those that have started. */
    int (*lend)(void *lend_argument, void (*task)(void *data), void *data);
    void *lend_argument;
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

/* A tensor made from a Py_buffer. `tensor` points into the struct, so do not copy or move it. */
typedef struct convgrad_buffer {
    convgrad_tensor tensor;
    int64_t shape[CONVGRAD_MAX_RANK];
    int64_t strides[CONVGRAD_MAX_RANK];
} convgrad_buffer;

#ifdef Py_PYTHON_H
typedef Py_buffer convgrad_py_buffer;
#else
typedef struct convgrad_py_buffer convgrad_py_buffer;
#endif

/* The answer to a result-shape query. */
typedef struct convgrad_shape {
    int32_t ndim;
    int64_t shape[8];
} convgrad_shape;

/* ---- Options. `size` is the struct's sizeof. Start from the convgrad_default_* functions below. ---- */

enum { CONVGRAD_CHANNELS_FIRST = 0, CONVGRAD_CHANNELS_LAST = 1 };
enum { CONVGRAD_ALGORITHM_AUTO = 0, CONVGRAD_ALGORITHM_DIRECT = 1, CONVGRAD_ALGORITHM_FAST = 2 };
/* What padding holds, with the meanings of numpy.pad. */
enum { CONVGRAD_PAD_ZEROS = 0, CONVGRAD_PAD_REFLECT, CONVGRAD_PAD_SYMMETRIC, CONVGRAD_PAD_EDGE, CONVGRAD_PAD_WRAP };
enum { CONVGRAD_PRELU_AUTO = 0, CONVGRAD_PRELU_ALL = 1, CONVGRAD_PRELU_CHANNEL = 2, CONVGRAD_PRELU_ELEMENT = 3 };
enum { CONVGRAD_UNIT_TRAIN = 0, CONVGRAD_UNIT_FROZEN = 1, CONVGRAD_UNIT_INFER = 2 };

/* After a norm, the three ReLUs save a mask for the gradient. Those from SILU on save none: their gradient reads
   the biases and the added input instead. */
enum {
    CONVGRAD_ACT_NONE = 0,
    CONVGRAD_ACT_RELU = 1,
    CONVGRAD_ACT_RELU6 = 2,
    CONVGRAD_ACT_LEAKY_RELU = 3,
    CONVGRAD_ACT_SILU = 4,
    CONVGRAD_ACT_HARDSWISH = 5,
    CONVGRAD_ACT_GELU = 6,
    CONVGRAD_ACT_PRELU = 7
};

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
    int64_t padding_mode;
    /* Applied last, by conv and conv_transpose. It is refused by conv_grad, and with `accumulate`. */
    int64_t activation;
    double slope;                 /* of LEAKY_RELU */
    const convgrad_tensor *alpha; /* the slopes of PRELU, one per channel */
    /* NULL, or an image to add after the bias, which may be the result itself. conv_grad adds another image to dx. */
    const convgrad_tensor *added;
} convgrad_conv_options;

typedef struct convgrad_columns_options {
    size_t size;
    convgrad_window window;
    int32_t axes; /* how many are spatial: 1, 2 or 3 */
    int32_t layout;
    int32_t accumulate; /* col2vol only */
    int64_t padding_mode;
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
    /* Forward only, but for a `bias` that the activation needs. Training updates the running statistics. */
    const convgrad_tensor *bias, *running_mean, *running_var;
    /* The saved state: written going forward, read going backward, ignored in inference. `conv` is
       dense, with its channels either first or last in memory, alike in both branches. */
    const convgrad_tensor *conv, *mean, *invstd;
    /* Backward only; NULL for a gradient that is not wanted. */
    const convgrad_tensor *dx, *dw, *dscale, *dbias;
    /* Backward only, in the main branch: the added input, if the activation needs it. */
    const convgrad_tensor *added;
    /* Backward only: NULL, or an image to add to dx, such as the gradient that x has from a residual's path. */
    const convgrad_tensor *added_to_dx;
} convgrad_branch;

/* A batch norm or a group norm, and its input. The fields are used as in convgrad_branch. */
typedef struct convgrad_norm {
    size_t size;
    int64_t groups;           /* 0: a batch norm. Otherwise each image has its own statistics for this many groups. */
    const convgrad_tensor *x; /* with 0 to 3 spatial axes, and the same strides in both passes */
    const convgrad_tensor *scale, *bias;               /* NULL for ones, and for zeros */
    const convgrad_tensor *running_mean, *running_var; /* ignored by a group norm; may both be NULL in training */
    const convgrad_tensor *mean, *invstd;              /* [channels], or [batch, groups] in C order */
    const convgrad_tensor *dx, *dscale, *dbias;
} convgrad_norm;

typedef struct convgrad_unit_options {
    size_t size;
    double momentum;
    double eps;
    int64_t mode;
    int64_t layout;
    int64_t algorithm;
    int64_t accumulate; /* gradient only */
    int64_t activation;
    double slope; /* of LEAKY_RELU */
    /* The slopes of PRELU, one per channel; and going backward their gradient, or NULL. */
    const convgrad_tensor *alpha, *dalpha;
} convgrad_unit_options;

/* ---- The functions. None needs the GIL, and any number of threads may call them at once.
 * `context` may be NULL, and so may a gradient that is not wanted. A call that is refused writes no tensor. ---- */

typedef struct convgrad_api {
    uint32_t version; /* the installed package's CONVGRAD_API_VERSION */
    /* `bias` may be NULL. */
    convgrad_status (*conv)(convgrad_context *context, const convgrad_tensor *x, const convgrad_tensor *w,
                            const convgrad_tensor *bias, const convgrad_tensor *y,
                            const convgrad_conv_options *options);
    /* Writes x. `bias` may be NULL, and so may `size`, which then is x's spatial size. */
    convgrad_status (*conv_transpose)(convgrad_context *context, const convgrad_tensor *y, const convgrad_tensor *w,
                                      const int64_t *size, const convgrad_tensor *bias, const convgrad_tensor *x,
                                      const convgrad_conv_options *options);
    /* x needs data only for dw, and w only for dx. */
    convgrad_status (*conv_grad)(convgrad_context *context, const convgrad_tensor *x, const convgrad_tensor *w,
                                 const convgrad_tensor *dy, const convgrad_tensor *dx, const convgrad_tensor *dw,
                                 const convgrad_tensor *dbias, const convgrad_conv_options *options);
    /* `kernel` and `size` have options->axes entries. */
    convgrad_status (*vol2col)(convgrad_context *context, const convgrad_tensor *vol, const int64_t *kernel,
                               const convgrad_tensor *col, const convgrad_columns_options *options);
    convgrad_status (*col2vol)(convgrad_context *context, const convgrad_tensor *col, const int64_t *size,
                               const convgrad_tensor *vol, const convgrad_columns_options *options);
    convgrad_status (*slice_grad)(convgrad_context *context, const convgrad_tensor *dy, const convgrad_tensor *dx,
                                  const convgrad_slice_options *options);
    convgrad_status (*prelu)(convgrad_context *context, const convgrad_tensor *x, const convgrad_tensor *alpha,
                             const convgrad_tensor *y, const convgrad_prelu_options *options);
    convgrad_status (*prelu_grad)(convgrad_context *context, const convgrad_tensor *x, const convgrad_tensor *alpha,
                                  const convgrad_tensor *dy, const convgrad_tensor *dx, const convgrad_tensor *dalpha,
                                  const convgrad_prelu_options *options);
    /* At least one of `shortcut` and the added input `z` is NULL. `mask` is uint8 with one bit per element of y,
       and is ignored without a ReLU of some kind and in inference. In inference `z` may be `y` itself. */
    convgrad_status (*resnet_unit)(convgrad_context *context, const convgrad_branch *main,
                                   const convgrad_branch *shortcut, const convgrad_tensor *z, const convgrad_tensor *y,
                                   const convgrad_tensor *mask, const convgrad_unit_options *options);
    /* `dz` is the gradient of an added input; a shortcut's is its own `dx`. */
    convgrad_status (*resnet_unit_grad)(convgrad_context *context, const convgrad_branch *main,
                                        const convgrad_branch *shortcut, const convgrad_tensor *mask,
                                        const convgrad_tensor *dy, const convgrad_tensor *dz,
                                        const convgrad_unit_options *options);
    /* The shapes of results. These read no data. conv_shape also serves the fused unit. */
    convgrad_status (*conv_shape)(convgrad_context *context, const convgrad_tensor *x, const convgrad_tensor *w,
                                  const convgrad_conv_options *options, convgrad_shape *shape);
    /* A NULL `size` asks for the smallest that fits, or under `same` for y's times the stride. */
    convgrad_status (*conv_transpose_shape)(convgrad_context *context, const convgrad_tensor *y,
                                            const convgrad_tensor *w, const int64_t *size,
                                            const convgrad_conv_options *options, convgrad_shape *shape);
    convgrad_status (*vol2col_shape)(convgrad_context *context, const convgrad_tensor *vol, const int64_t *kernel,
                                     const convgrad_columns_options *options, convgrad_shape *shape);
    convgrad_status (*col2vol_shape)(convgrad_context *context, const convgrad_tensor *col, const int64_t *size,
                                     const convgrad_columns_options *options, convgrad_shape *shape);
    /* Describes a buffer, which must stay acquired while the tensor is in use. Ask for it with PyBUF_RECORDS_RO.
       With `writable`, a read-only one is refused. */
    convgrad_status (*describe_buffer)(convgrad_context *context, const convgrad_py_buffer *view, int writable,
                                       convgrad_buffer *result);
    /* y = activation(norm(x) + z). `z` may be NULL. `mask` is as for the fused unit, but under a
       group norm each image starts a new byte. */
    convgrad_status (*normalize)(convgrad_context *context, const convgrad_norm *norm, const convgrad_tensor *z,
                                 const convgrad_tensor *y, const convgrad_tensor *mask,
                                 const convgrad_unit_options *options);
    /* `z` is read only if the activation needs it. */
    convgrad_status (*normalize_grad)(convgrad_context *context, const convgrad_norm *norm, const convgrad_tensor *z,
                                      const convgrad_tensor *mask, const convgrad_tensor *dy, const convgrad_tensor *dz,
                                      const convgrad_unit_options *options);
    /* The threads that a call from this thread gets by default, if no other is running. */
    int32_t (*get_num_threads)(void);
} convgrad_api;

#ifdef Py_PYTHON_H
/* Imports the package, with the GIL held. The table lasts as long as the process.
   Returns NULL with a Python exception set if convgrad is missing, or older than this header. */
static inline const convgrad_api *convgrad_import(void) {
    const convgrad_api *api = (const convgrad_api *)PyCapsule_Import(CONVGRAD_API_CAPSULE, 0);
    if (api && api->version < CONVGRAD_API_VERSION) {
        PyErr_Format(PyExc_ImportError,
                     "the installed convgrad has version %d of the C interface; expected %d or later",
                     (int)api->version, CONVGRAD_API_VERSION);
        return NULL;
    }
    return api;
}
#endif

/* ---- Structs with the defaults of the Python functions. ---- */

/* A C-ordered tensor in host memory, which refers to `shape`. float32 has the code CONVGRAD_FLOAT and 32 bits. */
static inline convgrad_tensor convgrad_dense(void *data, uint8_t code, uint8_t bits, int32_t ndim, int64_t *shape) {
    convgrad_tensor tensor = {data, {CONVGRAD_DEVICE_CPU, 0}, ndim, {code, bits, 1}, shape, NULL, 0};
    return tensor;
}

static inline convgrad_window convgrad_default_window(void) {
    convgrad_window window = {{1, 1, 1}, {1, 1, 1}, {0, 0, 0}, {0, 0, 0}, 0};
    return window;
}

static inline convgrad_context convgrad_default_context(void) {
    convgrad_context context;
    memset(&context, 0, sizeof context);
    context.size = sizeof context;
    return context;
}

static inline convgrad_conv_options convgrad_default_conv_options(void) {
    convgrad_conv_options options;
    memset(&options, 0, sizeof options);
    options.size = sizeof options;
    options.window = convgrad_default_window();
    options.groups = 1;
    options.slope = 0.01;
    return options;
}

static inline convgrad_columns_options convgrad_default_columns_options(int32_t axes) {
    convgrad_columns_options options;
    memset(&options, 0, sizeof options);
    options.size = sizeof options;
    options.window = convgrad_default_window();
    options.axes = axes;
    return options;
}

static inline convgrad_slice_options convgrad_default_slice_options(const int64_t *start, const int64_t *step) {
    convgrad_slice_options options;
    memset(&options, 0, sizeof options);
    options.size = sizeof options;
    options.start = start;
    options.step = step;
    return options;
}

static inline convgrad_prelu_options convgrad_default_prelu_options(void) {
    convgrad_prelu_options options;
    memset(&options, 0, sizeof options);
    options.size = sizeof options;
    return options;
}

static inline convgrad_branch convgrad_default_branch(void) {
    convgrad_branch branch;
    memset(&branch, 0, sizeof branch);
    branch.size = sizeof branch;
    branch.window = convgrad_default_window();
    branch.groups = 1;
    return branch;
}

static inline convgrad_unit_options convgrad_default_unit_options(void) {
    convgrad_unit_options options;
    memset(&options, 0, sizeof options);
    options.size = sizeof options;
    options.momentum = 0.9;
    options.eps = 1e-5;
    options.activation = CONVGRAD_ACT_RELU;
    options.slope = 0.01;
    return options;
}

static inline convgrad_norm convgrad_default_norm(void) {
    convgrad_norm norm;
    memset(&norm, 0, sizeof norm);
    norm.size = sizeof norm;
    return norm;
}

static inline convgrad_unit_options convgrad_default_normalize_options(void) {
    convgrad_unit_options options = convgrad_default_unit_options();
    options.activation = CONVGRAD_ACT_NONE;
    return options;
}

#ifdef __cplusplus
}
#endif

#endif
