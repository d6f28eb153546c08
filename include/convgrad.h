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

#endif
