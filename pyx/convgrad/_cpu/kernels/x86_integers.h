/* dot_integer_pairs on x86, for vectors of either size; isa_emulated_dot.h says what it computes. A header with VNNI
 * names its instruction in VPDPWSSD. This is assembly because, given the intrinsics, compilers regroup the additions or
 * copy the sums, and then spill. */
#define HAS_INTEGER_PAIRS

INLINE vec dot_integer_pairs(vec a, vec b, vec sum) {
#ifdef VPDPWSSD
    __asm__(VPDPWSSD " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
    vec products;
    __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
#endif
    return sum;
}
