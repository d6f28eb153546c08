/* Makes prepared calls of the table, each on a new thread that Python knows nothing of. */
#include <convgrad.h>
#include <pthread.h>

typedef struct {
    const convgrad_api *api;
    const char *operation;
    void *a[8];
    convgrad_status status;
} Call;

#define TRY(name, ...)                                                                                                 \
    if (strcmp(call->operation, #name) == 0)                                                                           \
    call->status = call->api->name(a[0], a[1], a[2], a[3], __VA_ARGS__)

static void *make_call(void *argument) {
    Call *call = argument;
    void **a = call->a;
    TRY(conv, a[4], a[5]);
    TRY(conv_transpose, a[4], a[5], a[6]);
    TRY(conv_grad, a[4], a[5], a[6], a[7]);
    TRY(vol2col, a[4]);
    TRY(col2vol, a[4]);
    TRY(prelu, a[4]);
    TRY(prelu_grad, a[4], a[5], a[6]);
    TRY(resnet_unit, a[4], a[5], a[6]);
    TRY(resnet_unit_grad, a[4], a[5], a[6]);
    TRY(normalize, a[4], a[5]);
    TRY(normalize_grad, a[4], a[5], a[6]);
    if (strcmp(call->operation, "slice_grad") == 0)
        call->status = call->api->slice_grad(a[0], a[1], a[2], a[3]);
    return NULL;
}

/* Returns the number of threads that ran. */
int make_calls(Call *calls, int count) {
    pthread_t threads[count];
    int started = 0;
    while (started < count && pthread_create(&threads[started], NULL, make_call, &calls[started]) == 0)
        started++;
    for (int index = 0; index < started; index++)
        pthread_join(threads[index], NULL);
    return started;
}
