/* What GCC and Clang spell differently. */
#ifndef CONVGRAD_COMPILER_H
#define CONVGRAD_COMPILER_H

#define PRAGMA(words) _Pragma(#words)
#define INLINE static inline __attribute__((always_inline))

/* UNROLLED is for a loop whose count is a constant once it is inlined, so that its arrays can be registers. Given a
 * number, Clang would unroll before it inlines. It would also vectorise an UNROLL_BY loop, behind tests of overlap that
 * cost more than a short row. TARGET lasts until END_TARGET. */
#ifdef __clang__
#define UNROLL_BY(times) PRAGMA(clang loop vectorize(disable) interleave(disable) unroll_count(times))
#define UNROLLED PRAGMA(clang loop unroll(full))
#define TARGET(features) PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define UNROLL_BY(times) PRAGMA(GCC unroll times)
#define UNROLLED UNROLL_BY(16)
#define TARGET(features) PRAGMA(GCC target(features))
#define END_TARGET
#endif

#endif
