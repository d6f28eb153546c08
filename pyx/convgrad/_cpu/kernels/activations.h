/* The activations and their derivatives, with PyTorch's choices at the kinks. NaN passes through each.
 *
 * The derivative of a ReLU of any kind is one bit, which the forward pass saves in a mask. That of a smooth activation
 * (SiLU, GELU or hardswish) is computed from its argument t. PReLU counts as smooth, since the gradient of its slopes
 * needs t. */

#if REAL_BYTES == 4
#define FRACTION_BITS 23
#define EXPONENT_BIAS 127
#define EXP_DEGREE 6 /* of the Taylor series in exponential() */
typedef uint32_t unsigned_bits;
#else
#define FRACTION_BITS 52
#define EXPONENT_BIAS 1023
#define EXP_DEGREE 13
typedef uint64_t unsigned_bits;
#endif

static const real INVERSE_FACTORIALS[] = {
    1,          1,           1.0 / 2,      1.0 / 6,       1.0 / 24,       1.0 / 120,       1.0 / 720,
    1.0 / 5040, 1.0 / 40320, 1.0 / 362880, 1.0 / 3628800, 1.0 / 39916800, 1.0 / 479001600, 1.0 / 6227020800,
};

/* With u = 1 / (t + 4), the normal distribution's tail beyond t >= 0 is exp(-t^2 / 2) * u * P(1 - 8 * u).
 * This P, from its constant term on, interpolates that at Chebyshev's nodes, to within 7e-8 or 2e-15. */
static const real NORMAL_TAIL[] = {
#if REAL_BYTES == 4
    0.75528514,    -0.60789657,   0.38713756,  -0.18652418,   0.060395315,
    -0.0075212554, -0.0034761964, 0.001575752, 0.00012934013, -0.00016261631,
#else
    0.7552851304157506,     -0.6078966419718922,     0.3871374007424298,      -0.18652185795963128,
    0.060396574882292935,   -0.007540188967792351,   -0.0034796922315711975,  0.0016308184748796647,
    0.00013334321382693293, -0.00023109508145428907, -1.903052474772268e-06,  3.514542174718732e-05,
    7.012058008268108e-07,  -5.922529926397848e-06,  -6.000175108828481e-07,  1.0265202837548303e-06,
    2.3490265706133654e-07, -1.61868558377467e-07,   -5.6618983160491485e-08, 1.9410301364889664e-08,
    6.7584989236676385e-09, -1.2472406882176393e-09,
#endif
};

/* Horner's rule, with the constant term first in the array. The unrolling is full: no degree here reaches 32. */
INLINE vec polynomial(const real *coefficients, int degree, vec x) {
    vec sum = splat(coefficients[degree]);
    UNROLL_BY(32) for (int power = degree - 1; power >= 0; power--) sum = fmadd(sum, x, splat(coefficients[power]));
    return sum;
}

/* exp(x) = 2^n * exp(x - n * log(2)), where n is the whole number nearest to x / log(2), and the second factor is a
 * Taylor series. x is clamped so that at the ends of its range 2^n has the bits of 0 and of infinity. */
INLINE vec exponential(vec x) {
    typedef unsigned_bits bits __attribute__((vector_size(VECTOR_BYTES)));
    /* Adding this rounds n, and leaves its biased exponent in the low bits. */
    const real shift = 1.5 * ((int64_t)1 << FRACTION_BITS) + EXPONENT_BIAS;
    const real ln2_high = 0x1.62e4p-1, ln2_low = 1.4286068203094173e-06; /* n * ln2_high is exact */
    const real log2e = 1.4426950408889634;
    x = at_most(at_least(x, -(EXPONENT_BIAS - 0.01) / log2e), (EXPONENT_BIAS + 0.99) / log2e);
    vec shifted = fmadd(x, splat(log2e), splat(shift)), n = shifted - shift;
    vec reduced = fmadd(n, splat(-ln2_low), fmadd(n, splat(-ln2_high), x));
    return polynomial(INVERSE_FACTORIALS, EXP_DEGREE, reduced) * (vec)((bits)shifted << FRACTION_BITS);
}

/* SiLU and GELU are t * cdf(t), for the logistic and the normal distribution. Also sets `density`, the cdf's
 * derivative. The 4 and the 8 belong to the fit of NORMAL_TAIL. */
INLINE vec cdf_of(int32_t kind, vec t, vec *density) {
    if (kind == CONVGRAD_ACT_SILU) {
        vec cdf = 1 / (1 + exponential(-t));
        *density = cdf * (1 - cdf);
        return cdf;
    }
    vec gaussian = exponential(t * t * (real)-0.5), u = 1 / (magnitude(t) + 4);
    vec tail = gaussian * u * polynomial(NORMAL_TAIL, sizeof NORMAL_TAIL / sizeof *NORMAL_TAIL - 1, 1 - 8 * u);
    *density = gaussian * (real)0.3989422804014327; /* 1 / sqrt(2 pi) */
    return blend(t < 0, tail, 1 - tail);
}

INLINE vec relu(vec t) { return blend(t <= 0, (vec){0}, t); }
INLINE vec relu6(vec t) { return at_most(at_least(t, 0), 6); }
INLINE vec leaky_relu(vec t, vec slope) { return blend(t > 0, t, t * slope); }

/* A ReLU of any kind, or no activation. */
INLINE vec any_relu(int32_t kind, real slope, vec t) {
    if (kind == CONVGRAD_ACT_RELU)
        return relu(t);
    if (kind == CONVGRAD_ACT_RELU6)
        return relu6(t);
    return kind == CONVGRAD_ACT_LEAKY_RELU ? leaky_relu(t, splat(slope)) : t;
}

/* A bit for each lane in which any_relu's derivative is 1. At a NaN that is so for a plain ReLU alone. */
INLINE uint32_t relu_mask_bits(int32_t kind, vec t) {
    if (kind == CONVGRAD_ACT_RELU)
        return positive_bits(blend(t == t, t, splat(1)));
    return positive_bits(kind == CONVGRAD_ACT_RELU6 ? blend(t < 6, t, (vec){0}) : t);
}

/* SiLU, GELU, or hardswish, which is t * relu6(t + 3) / 6. */
INLINE vec smooth_activation(int32_t kind, vec t) {
    vec unused;
    return t * (kind == CONVGRAD_ACT_HARDSWISH ? relu6(t + 3) * (real)(1.0 / 6) : cdf_of(kind, t, &unused));
}

/* dy times its derivative at t. */
INLINE vec smooth_activation_grad(int32_t kind, vec t, vec dy) {
    if (kind == CONVGRAD_ACT_HARDSWISH)
        return blend(t <= -3, (vec){0}, blend(t >= 3, dy, dy * fmadd(t, splat(1.0 / 3), splat(0.5))));
    vec density, cdf = cdf_of(kind, t, &density);
    return dy * fmadd(t, density, cdf);
}
