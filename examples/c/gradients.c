/* Takes the gradients of four convolutions at once, each on a thread of its own and in malloc'ed buffers.
 * Writes x, w, dy, dx and dw of each to the file that is named, as raw float32. */
#include <Python.h>

#include <convgrad.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

enum { JOBS = 4 };
enum { X, W, DY, DX, DW, ARRAYS };

typedef struct {
    const convgrad_api *api;
    unsigned seed;
    float *data[ARRAYS];
    size_t count[ARRAYS];
    convgrad_context context;
    convgrad_status status;
} Job;

static void *checked(void *memory) {
    if (!memory) {
        perror("gradients");
        exit(1);
    }
    return memory;
}

static void allocate(Job *job, int which, convgrad_tensor *tensor) {
    size_t count = 1;
    for (int axis = 0; axis < tensor->ndim; axis++)
        count *= tensor->shape[axis];
    job->count[which] = count;
    tensor->data = job->data[which] = checked(malloc(count * sizeof(float)));
    for (size_t i = 0; which < DX && i < count; i++)
        job->data[which][i] = rand_r(&job->seed) / (float)RAND_MAX - 0.5f;
}

static void *take_gradients(void *argument) {
    Job *job = argument;
    int64_t x_shape[] = {4, 32, 28, 28}, w_shape[] = {48, 32, 3, 3};
    convgrad_shape y;
    convgrad_tensor t[ARRAYS];
    convgrad_context *context = &job->context;
    convgrad_conv_options options = convgrad_default_conv_options();
    options.window.same = 1;
    *context = convgrad_default_context();

    t[X] = t[DX] = convgrad_dense(NULL, CONVGRAD_FLOAT, 32, 4, x_shape);
    t[W] = t[DW] = convgrad_dense(NULL, CONVGRAD_FLOAT, 32, 4, w_shape);
    if ((job->status = job->api->conv_shape(context, &t[X], &t[W], &options, &y)))
        return NULL;
    t[DY] = convgrad_dense(NULL, CONVGRAD_FLOAT, 32, y.ndim, y.shape);

    /* Optional: with scratch of our own, convgrad allocates none. */
    context->dry_run = 1;
    if ((job->status = job->api->conv_grad(context, &t[X], &t[W], &t[DY], &t[DX], &t[DW], NULL, &options)))
        return NULL;
    context->dry_run = 0;
    context->scratch_bytes = context->scratch_needed;
    context->scratch = checked(malloc(context->scratch_bytes));

    for (int which = 0; which < ARRAYS; which++)
        allocate(job, which, &t[which]);
    job->status = job->api->conv_grad(context, &t[X], &t[W], &t[DY], &t[DX], &t[DW], NULL, &options);
    free(context->scratch);
    return NULL;
}

int main(int argc, char **argv) {
    Job jobs[JOBS];
    pthread_t threads[JOBS];
    if (argc != 2) {
        fprintf(stderr, "usage: %s OUTPUT\n", argv[0]);
        return 2;
    }

    /* Python is needed for the import alone. This thread goes on holding the GIL, which the calls never ask for. */
    Py_Initialize();
    const convgrad_api *api = convgrad_import();
    if (!api) {
        PyErr_Print();
        return 1;
    }

    for (int index = 0; index < JOBS; index++) {
        jobs[index] = (Job){.api = api, .seed = index};
        if (pthread_create(&threads[index], NULL, take_gradients, &jobs[index])) {
            fprintf(stderr, "could not start a thread\n");
            return 1;
        }
    }
    FILE *output = checked(fopen(argv[1], "wb"));
    for (int index = 0; index < JOBS; index++) {
        Job *job = &jobs[index];
        pthread_join(threads[index], NULL);
        if (job->status != CONVGRAD_OK) {
            fprintf(stderr, "job %d: %s\n", index, job->context.message);
            return 1;
        }
        for (int which = 0; which < ARRAYS; which++) {
            fwrite(job->data[which], sizeof(float), job->count[which], output);
            free(job->data[which]);
        }
    }
    if (ferror(output) || fclose(output)) {
        perror(argv[1]);
        return 1;
    }
    return Py_FinalizeEx() != 0;
}
