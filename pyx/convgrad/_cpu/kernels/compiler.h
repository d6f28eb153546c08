/* What GCC and Clang spell differently. */
#ifndef CONVGRAD_COMPILER_H
#define CONVGRAD_COMPILER_H

#define PRAGMA(words) _Pragma(#words)
#define INLINE static inline __attribute__((always_inline))
#define NOT_INLINED static __attribute__((noinline))

/* UNROLLED        unrolls in full a loop whose count is a constant once it is inlined, so that the arrays that it
 *                 indexes can live in registers. Given a number instead, Clang would unroll before it inlines.
 * UNROLL_BY(n)    unrolls a loop n times and does no more. Clang would also vectorise it, behind tests of overlap that
 *                 cost more than a short row.
 * TARGET(list)    compiles the functions from there to END_TARGET for these features. */
#ifdef __clang__
#define UNROLL_BY(times) PRAGMA(clang loop vectorize(disable) interleave(disable) unroll_count(times))
#define UNROLLED PRAGMA(clang loop unroll(full))
#define TARGET(features) PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define UNROLL_BY(times) PRAGMA(GCC unroll times)
#define UNROLLED UNROLL_BY(16) /* GCC needs a bound; this is the most lanes in a vector */
#define TARGET(features) PRAGMA(GCC target(features))
#define END_TARGET
#endif

#endif
