/* dot_integer_pairs on x86, for vectors of either size; isa_emulated_dot.h says what it computes. This is assembly
 * because, given the intrinsics, compilers regroup the additions or copy the sums, and then spill. */
#define HAS_INTEGER_PAIRS

INLINE vec dot_integer_pairs(vec a, vec b, vec sum) {
#if defined(HAS_VNNI) && VECTOR_BYTES == 32 /* which needs the VEX encoding, and so the first 16 registers */
    __asm__("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#elif defined(HAS_VNNI)
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
    vec products;
    __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
#endif
    return sum;
}
