/* Paddle calls a kernel with nothing that tells which kernel it is. So each gets a number, and two entry points that
 * pass the number on:
 *
 *     a graph calls       kernel(context)
 *     eager mode calls    kernel(device, inputs..., attributes..., outputs...), with a signature of the kernel's own
 *
 * One C signature serves all the eager ones. On Linux, x86-64 and aarch64 both pass floats in one series of registers,
 * and all else as 8-byte words in another series and then on the stack, whether or not the callee is variadic. So only
 * the order among the floats matters, and that among the words; and a callee ignores arguments that it does not have.
 */
#include <stdarg.h>
#include <stdint.h>

enum { MOST_KERNELS = 64, MOST_FLOATS = 2, MOST_FORWARDED_WORDS = 16 };

typedef void (*EagerEntry)(float, float, void *device, ...);

static void (*on_graph_call)(int kernel, void *context);
static void (*on_eager_call)(int kernel, void *device, const float *floats, void *words);

/* A bool or an int is the low bytes of its word, and the other bytes are undefined. */
static inline uintptr_t next_word(void *words) { return va_arg(*(va_list *)words, uintptr_t); }

static inline void call_eager_entry(void *entry, void *device, const float *floats, const uintptr_t *w) {
    ((EagerEntry)entry)(floats[0], floats[1], device, w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9], w[10],
                        w[11], w[12], w[13], w[14], w[15]);
}

/* `number` is an octal literal of three digits. */
#define DEFINE_ENTRIES(number)                                                                                         \
    static void graph_entry_##number(void *context) { on_graph_call(number, context); }                                \
    static void eager_entry_##number(float first, float second, void *device, ...) {                                   \
        const float floats[MOST_FLOATS] = {first, second};                                                             \
        va_list words;                                                                                                 \
        va_start(words, device);                                                                                       \
        on_eager_call(number, device, floats, &words);                                                                 \
        va_end(words);                                                                                                 \
    }
#define LIST_ENTRIES(number) {(void *)graph_entry_##number, (void *)eager_entry_##number},

/* clang-format off */
#define FOR_EIGHT(F, n) F(n##0) F(n##1) F(n##2) F(n##3) F(n##4) F(n##5) F(n##6) F(n##7)
#define FOR_EACH_NUMBER(F) FOR_EIGHT(F, 00) FOR_EIGHT(F, 01) FOR_EIGHT(F, 02) FOR_EIGHT(F, 03) \
                           FOR_EIGHT(F, 04) FOR_EIGHT(F, 05) FOR_EIGHT(F, 06) FOR_EIGHT(F, 07)
/* clang-format on */

FOR_EACH_NUMBER(DEFINE_ENTRIES)

typedef struct {
    void *graph, *eager;
} Entries;

static const Entries ENTRIES[MOST_KERNELS] = {FOR_EACH_NUMBER(LIST_ENTRIES)};
