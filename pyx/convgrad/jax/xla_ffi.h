/* The starts of the structs of XLA's FFI that the handler uses, at major version 0. Later minor versions only append.
 * A test holds every offset and constant to jaxlib's own header. */
#include <stddef.h>
#include <stdint.h>

enum { XLA_METADATA_EXTENSION = 1, XLA_ARRAY_ATTRIBUTE = 1 };
enum { XLA_INVALID_ARGUMENT = 3, XLA_RESOURCE_EXHAUSTED = 8 };
enum { XLA_S64 = 5, XLA_F16 = 10, XLA_F32 = 11, XLA_F64 = 12, XLA_BF16 = 16 };

typedef struct {
    size_t struct_size;
    void *extension_start;
    int major_version, minor_version;
} XlaVersion;

typedef struct {
    size_t struct_size;
    XlaVersion api_version;
    uint32_t traits;
} XlaMetadata;

typedef struct {
    size_t struct_size;
    int type;
    void *next;
    XlaMetadata *metadata; /* if the type says so */
} XlaExtension;

typedef struct {
    size_t struct_size;
    void *extension_start;
    const char *message;
    int errc;
} XlaErrorRequest;

typedef struct {
    size_t struct_size;
    void *extension_start;
    void *error;
} XlaErrorRelease;

typedef struct {
    size_t struct_size;
    void *extension_start;
    void *ctx;
    void (*task)(void *data);
    void *data;
} XlaTask;

typedef struct {
    size_t struct_size;
    void *extension_start;
    void *ctx;
    int64_t *num_threads;
} XlaThreadQuery;

/* A function that returns a pointer gives an error, or NULL. */
typedef struct {
    size_t struct_size;
    void *extension_start;
    XlaVersion api_version;
    const void *internal_api;
    void *(*create_error)(XlaErrorRequest *);
    void *get_message;
    void (*destroy_error)(XlaErrorRelease *);
    void *unused[8];
    void *(*schedule)(XlaTask *);
    void *(*count_threads)(XlaThreadQuery *);
} XlaApi;

typedef struct {
    size_t struct_size;
    void *extension_start;
    int dtype;
    void *data;
    int64_t rank;
    int64_t *dims;
} XlaBuffer;

typedef struct {
    size_t struct_size;
    void *extension_start;
    int64_t size;
    int *types;
    XlaBuffer **buffers;
} XlaBuffers;

typedef struct {
    int dtype;
    size_t size;
    void *data;
} XlaArray;

typedef struct {
    size_t struct_size;
    void *extension_start;
    int64_t size;
    int *types;
    void *names;
    void **attrs;
} XlaAttributes;

typedef struct {
    size_t struct_size;
    XlaExtension *extension_start;
    const XlaApi *api;
    void *ctx;
    int stage;
    XlaBuffers args, rets;
    XlaAttributes attrs;
} XlaFrame;
