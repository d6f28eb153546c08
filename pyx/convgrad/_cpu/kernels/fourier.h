/* Mixed-radix FFTs with one signal in each lane, so that a butterfly needs no shuffle; simd.h gives the operands.
 *
 * The forward transform decimates in frequency. Its first pass has one span, the whole line, and each pass cuts every
 * span into `radix` shorter ones for the next. For 24 points:
 *
 *     span 24, radix 3:   butterflies over points (k, k + 8, k + 16) for k < 8, and then twiddle factors
 *     span 8, radix 8:    one butterfly over each of 0..7, 8..15 and 16..23
 *
 * The inverse runs the transposed passes in the opposite order, with the real and imaginary parts exchanged. So the
 * spectrum is never put in order, which an elementwise product does not need. */

#define MAX_RADIX 8
#define MAX_PASSES 32 /* every pass at least halves the span */

/* A complex number in each lane. */
typedef struct {
    vec re, im;
} cvec;

/* A line of complex vectors in memory. */
typedef struct {
    char *re;     /* the first point's real part */
    char *im;     /* and its imaginary part */
    int64_t step; /* bytes from one point to the next */
} Points;

/* When a pass multiplies by its twiddle factors: they are all 1 where a span is a single butterfly. */
typedef enum { NO_TWIDDLES, TWIDDLE_AFTER, TWIDDLE_BEFORE } Twiddling;

INLINE cvec plus(cvec a, cvec b) { return (cvec){a.re + b.re, a.im + b.im}; }
INLINE cvec minus(cvec a, cvec b) { return (cvec){a.re - b.re, a.im - b.im}; }
INLINE cvec scaled(cvec a, real factor) { return (cvec){a.re * factor, a.im * factor}; }
INLINE cvec times_minus_i(cvec a) { return (cvec){a.im, -a.re}; }
INLINE cvec conjugate(cvec a) { return (cvec){a.re, -a.im}; }
INLINE cvec times(cvec a, cvec b) { return (cvec){fmadd(a.re, b.re, -(a.im * b.im)), fmadd(a.re, b.im, a.im * b.re)}; }

/* Point `at` of a dense line, [point][real, imaginary][lane]. */
INLINE cvec load_point(const char *points, int64_t at) {
    return (cvec){load(points + 2 * at * VECTOR_BYTES), load(points + (2 * at + 1) * VECTOR_BYTES)};
}

INLINE void store_point(char *points, int64_t at, cvec value) {
    store(points + 2 * at * VECTOR_BYTES, value.re);
    store(points + (2 * at + 1) * VECTOR_BYTES, value.im);
}

/* The DFT of (a, b, c, d), written to every `step`-th element of `to`. */
INLINE void butterfly_4(cvec *to, cvec a, cvec b, cvec c, cvec d, int step) {
    cvec even = plus(a, c), odd = plus(b, d);
    cvec even_difference = minus(a, c), odd_difference = times_minus_i(minus(b, d));
    to[0] = plus(even, odd);
    to[step] = plus(even_difference, odd_difference);
    to[2 * step] = minus(even, odd);
    to[3 * step] = minus(even_difference, odd_difference);
}

/* v[p] = the sum over q of v[q] * exp(-2 pi i p q / radix) */
INLINE void butterfly(cvec *v, int radix) {
    if (radix == 2) {
        cvec sum = plus(v[0], v[1]);
        v[1] = minus(v[0], v[1]), v[0] = sum;
    } else if (radix == 3) {
        cvec sum = plus(v[1], v[2]), middle = minus(v[0], scaled(sum, 0.5));
        const real sin_1 = 0.8660254037844386; /* sin(2 pi / 3) */
        cvec side = scaled(times_minus_i(minus(v[1], v[2])), sin_1);
        v[0] = plus(v[0], sum), v[1] = plus(middle, side), v[2] = minus(middle, side);
    } else if (radix == 4) {
        butterfly_4(v, v[0], v[1], v[2], v[3], 1);
    } else if (radix == 5) {
        /* The cosines and sines of 2 pi / 5 and of twice that. */
        const real cos_1 = 0.30901699437494745, cos_2 = -0.8090169943749475;
        const real sin_1 = 0.9510565162951535, sin_2 = 0.5877852522924731;
        cvec sum_1 = plus(v[1], v[4]), sum_2 = plus(v[2], v[3]);
        cvec difference_1 = times_minus_i(minus(v[1], v[4])), difference_2 = times_minus_i(minus(v[2], v[3]));
        cvec middle_1 = plus(plus(v[0], scaled(sum_1, cos_1)), scaled(sum_2, cos_2));
        cvec middle_2 = plus(plus(v[0], scaled(sum_1, cos_2)), scaled(sum_2, cos_1));
        cvec side_1 = plus(scaled(difference_1, sin_1), scaled(difference_2, sin_2));
        cvec side_2 = minus(scaled(difference_1, sin_2), scaled(difference_2, sin_1));
        v[0] = plus(v[0], plus(sum_1, sum_2));
        v[1] = plus(middle_1, side_1), v[4] = minus(middle_1, side_1);
        v[2] = plus(middle_2, side_2), v[3] = minus(middle_2, side_2);
    } else {
        /* Radix 8: one step of radix 2, and then radix 4 for the even and for the odd outputs. */
        const real sqrt_half = 0.7071067811865476;
        cvec sum[4], difference[4];
        UNROLLED for (int q = 0; q < 4; q++) sum[q] = plus(v[q], v[q + 4]), difference[q] = minus(v[q], v[q + 4]);
        butterfly_4(v, sum[0], sum[1], sum[2], sum[3], 2);
        butterfly_4(v + 1, difference[0], scaled(plus(difference[1], times_minus_i(difference[1])), sqrt_half),
                    times_minus_i(difference[2]), scaled(minus(times_minus_i(difference[3]), difference[3]), sqrt_half),
                    2);
    }
}

/* v[q] *= the root of unity that lies q * step bytes into the table */
INLINE void twiddle(cvec *v, int radix, const char *roots, int64_t step) {
    UNROLLED for (int q = 1; q < radix; q++) {
        roots += step;
        v[q] = times(v[q], (cvec){splat(load_real(roots)), splat(load_real(roots + REAL_BYTES))});
    }
}

/* One pass over the line. Each span has span / radix butterflies, whose points lie that many apart. */
INLINE void run_pass(int radix, Twiddling when, Points to, Points from, const FftLine *line, int64_t span) {
    const int64_t butterflies = span / radix, root_step = line->length / span * 2 * REAL_BYTES, length = line->length;
    const char *roots = line->roots;
    for (int64_t first = 0; first < length; first += span) {
        for (int64_t at = 0; at < (when == NO_TWIDDLES ? 1 : butterflies); at++) {
            cvec v[MAX_RADIX];
            int64_t offset = (first + at) * from.step;
            UNROLLED for (int q = 0; q < radix; q++, offset += butterflies * from.step) {
                v[q] = (cvec){load(from.re + offset), load(from.im + offset)};
                KEEP_MOVING(offset);
            }
            if (when == TWIDDLE_BEFORE)
                twiddle(v, radix, roots, at * root_step);
            butterfly(v, radix);
            if (when == TWIDDLE_AFTER)
                twiddle(v, radix, roots, at * root_step);
            offset = (first + at) * to.step;
            UNROLLED for (int q = 0; q < radix; q++, offset += butterflies * to.step) {
                store(to.re + offset, v[q].re);
                store(to.im + offset, v[q].im);
                KEEP_MOVING(offset);
            }
        }
    }
}

INLINE void dispatch_twiddling(int radix, int inverse, Points to, Points from, const FftLine *line, int64_t span) {
    if (span == radix)
        run_pass(radix, NO_TWIDDLES, to, from, line, span);
    else if (inverse)
        run_pass(radix, TWIDDLE_BEFORE, to, from, line, span);
    else
        run_pass(radix, TWIDDLE_AFTER, to, from, line, span);
}

/* Transforms the line in place. The first pass reads it, the last writes it, and in between the points are in `work`.
 */
static void fourier_line(const FftLine *line, int inverse) {
    assert(line->data && line->roots && line->work && line->length > 0);
    assert(inverse == 0 || inverse == 1);
    const int64_t part_step = VECTOR_BYTES;
    const Points data = {line->data + inverse * line->imaginary, line->data + !inverse * line->imaginary, line->step};
    const Points work = {line->work + inverse * part_step, line->work + !inverse * part_step, 2 * VECTOR_BYTES};
    int64_t spans[MAX_PASSES];
    int passes = 0;
    for (int64_t span = line->length; span > 1; span /= radix_of(span))
        spans[passes++] = span;
    for (int pass = 0; pass < passes; pass++) {
        const Points from = pass == 0 ? data : work, to = pass == passes - 1 ? data : work;
        const int64_t span = spans[inverse ? passes - 1 - pass : pass];
        const int radix = radix_of(span);
        if (radix == 8)
            dispatch_twiddling(8, inverse, to, from, line, span);
        else if (radix == 5)
            dispatch_twiddling(5, inverse, to, from, line, span);
        else if (radix == 4)
            dispatch_twiddling(4, inverse, to, from, line, span);
        else if (radix == 3)
            dispatch_twiddling(3, inverse, to, from, line, span);
        else
            run_pass(2, NO_TWIDDLES, to, from, line, span);
    }
}

/* Transposes LANES rows into the lanes of `work`, or back if `inverse`. */
static void transpose_rows(const FftLine *line, int inverse) {
    for (int64_t column = 0; column < line->length; column += LANES) {
        for (int part = 0; part < 2; part++) {
            char *rows = line->data + column * REAL_BYTES + part * line->imaginary;
            char *lanes = line->work + (2 * column + part) * VECTOR_BYTES;
            transpose_square(inverse ? rows : lanes, inverse ? line->step : 2 * VECTOR_BYTES, AS_REAL,
                             inverse ? lanes : rows, inverse ? 2 * VECTOR_BYTES : line->step, AS_REAL, LANES, LANES,
                             WRITE);
        }
    }
}

/* Applies the four-step method's twiddle factors to `work`. Each is the product of a coarse and a fine one, which keeps
 * their table small. */
INLINE void twiddle_rows(const FftRows *rows, int inverse) {
    for (int64_t first = 0; rows->twiddles && first < rows->line.length; first += LANES) {
        const cvec coarse = load_point(rows->twiddles, LANES + first / LANES);
        for (int at = 0; at < LANES; at++) {
            cvec factor = times(coarse, load_point(rows->twiddles, at)),
                 value = load_point(rows->line.work, first + at);
            store_point(rows->line.work, first + at, times(value, inverse ? conjugate(factor) : factor));
        }
    }
}

/* Returns the spectrum's energy for TO_SPECTRUM, and otherwise 0. */
static double fourier_rows(const FftRows *given, FftRowsStage stage) {
    assert(given->line.length > 0 && given->line.length % LANES == 0);
    assert(stage == FROM_SPECTRUM || given->spectrum);
    assert(stage == TO_SPECTRUM || stage == FILTER_ROWS || given->sums);
    const FftRows rows = *given;
    char *work = rows.line.work;
    const FftLine in_lanes = {work, 2 * VECTOR_BYTES, VECTOR_BYTES, rows.line.length, rows.line.roots, work};
    vec real_squares = {0}, imaginary_squares = {0};
    if (stage != FROM_SPECTRUM) {
        transpose_rows(&rows.line, 0);
        twiddle_rows(&rows, 0);
        fourier_line(&in_lanes, 0);
    }
    for (int64_t at = 0; at < rows.line.length; at++) {
        if (stage == TO_SPECTRUM) {
            const cvec point = scaled(load_point(work, at), rows.scale);
            real_squares = fmadd(point.re, point.re, real_squares);
            imaginary_squares = fmadd(point.im, point.im, imaginary_squares);
            store_point(rows.spectrum, at, point);
        } else if (stage == FROM_SPECTRUM) {
            store_point(work, at, scaled(load_point(rows.sums, at), rows.scale));
        } else {
            cvec product = times(load_point(work, at), conjugate(load_point(rows.spectrum, at)));
            if (stage == CORRELATE)
                store_point(rows.sums, at, plus(load_point(rows.sums, at), product));
            else
                store_point(work, at, product);
        }
    }
    if (stage == FILTER_ROWS || stage == FROM_SPECTRUM) {
        fourier_line(&in_lanes, 1);
        twiddle_rows(&rows, 1);
        transpose_rows(&rows.line, 1);
    }
    return stage == TO_SPECTRUM ? sum_lanes(real_squares + imaginary_squares) : 0;
}
