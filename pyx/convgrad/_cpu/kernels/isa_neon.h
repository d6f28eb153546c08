/* aarch64 runs the portable primitives, which the compiler turns into NEON. */
#ifdef __aarch64__
#include "isa_baseline.h"
#endif
