/* Fourier transforms with one signal in each lane, so that a butterfly needs no shuffle; simd.h gives the layout.
 *
 * Going forward they decimate in frequency. The inverse runs the transposed passes in the opposite order, with the real
 * and imaginary parts exchanged. So the spectrum is never put in order. */

typedef struct {
    vec re, im;
} cvec;

/* Complex vectors, `step` apart. */
typedef struct {
    char *re, *im;
    int64_t step;
} Points;

typedef enum { NEVER, AFTER, BEFORE } Twiddling; /* the butterfly */

INLINE cvec plus(cvec a, cvec b) { return (cvec){a.re + b.re, a.im + b.im}; }
INLINE cvec minus(cvec a, cvec b) { return (cvec){a.re - b.re, a.im - b.im}; }
INLINE cvec scaled(cvec a, real factor) { return (cvec){a.re * factor, a.im * factor}; }
INLINE cvec turned(cvec a) { return (cvec){a.im, -a.re}; } /* times -i */
INLINE cvec conjugate(cvec a) { return (cvec){a.re, -a.im}; }
INLINE cvec times(cvec a, cvec b) { return (cvec){fused(a.re, b.re, -(a.im * b.im)), fused(a.re, b.im, a.im * b.re)}; }

INLINE cvec load_point(const char *points, int64_t at) {
    return (cvec){load(points + 2 * at * VECTOR_BYTES), load(points + (2 * at + 1) * VECTOR_BYTES)};
}

INLINE void store_point(char *points, int64_t at, cvec value) {
    store(points + 2 * at * VECTOR_BYTES, value.re);
    store(points + (2 * at + 1) * VECTOR_BYTES, value.im);
}

INLINE void butterfly_4(cvec *to, cvec a, cvec b, cvec c, cvec d, int step) {
    cvec even = plus(a, c), odd = plus(b, d), near = minus(a, c), far = turned(minus(b, d));
    to[0] = plus(even, odd), to[step] = plus(near, far), to[2 * step] = minus(even, odd),
    to[3 * step] = minus(near, far);
}

/* v[p] = the sum over q of v[q] * exp(-2 pi i p q / radix) */
INLINE void butterfly(cvec *v, int radix) {
    if (radix == 2) {
        cvec sum = plus(v[0], v[1]);
        v[1] = minus(v[0], v[1]), v[0] = sum;
    } else if (radix == 3) {
        cvec sum = plus(v[1], v[2]), middle = minus(v[0], scaled(sum, 0.5));
        cvec side = scaled(turned(minus(v[1], v[2])), 0.8660254037844386);
        v[0] = plus(v[0], sum), v[1] = plus(middle, side), v[2] = minus(middle, side);
    } else if (radix == 4) {
        butterfly_4(v, v[0], v[1], v[2], v[3], 1);
    } else if (radix == 5) {
        const real cos_1 = 0.30901699437494745, cos_2 = -0.8090169943749475;
        const real sin_1 = 0.9510565162951535, sin_2 = 0.5877852522924731;
        cvec sum_1 = plus(v[1], v[4]), sum_2 = plus(v[2], v[3]);
        cvec gap_1 = turned(minus(v[1], v[4])), gap_2 = turned(minus(v[2], v[3]));
        cvec middle_1 = plus(plus(v[0], scaled(sum_1, cos_1)), scaled(sum_2, cos_2));
        cvec middle_2 = plus(plus(v[0], scaled(sum_1, cos_2)), scaled(sum_2, cos_1));
        cvec side_1 = plus(scaled(gap_1, sin_1), scaled(gap_2, sin_2));
        cvec side_2 = minus(scaled(gap_1, sin_2), scaled(gap_2, sin_1));
        v[0] = plus(v[0], plus(sum_1, sum_2));
        v[1] = plus(middle_1, side_1), v[4] = minus(middle_1, side_1);
        v[2] = plus(middle_2, side_2), v[3] = minus(middle_2, side_2);
    } else {
        const real root = 0.7071067811865476;
        cvec sum[4], gap[4];
        UNROLLED for (int q = 0; q < 4; q++) sum[q] = plus(v[q], v[q + 4]), gap[q] = minus(v[q], v[q + 4]);
        butterfly_4(v, sum[0], sum[1], sum[2], sum[3], 2);
        butterfly_4(v + 1, gap[0], scaled(plus(gap[1], turned(gap[1])), root), turned(gap[2]),
                    scaled(minus(turned(gap[3]), gap[3]), root), 2);
    }
}

INLINE void twiddle(cvec *v, int radix, const char *roots, int64_t step) {
    UNROLLED for (int q = 1; q < radix; q++) {
        roots += step;
        v[q] = times(v[q], (cvec){splat(load_real(roots)), splat(load_real(roots + REAL_BYTES))});
    }
}

/* The butterflies of each run of `span` points. */
INLINE void pass_of(int radix, Twiddling when, Points to, Points from, const Signals *line, int64_t span) {
    const int64_t gap = span / radix, root_step = line->length / span * 2 * REAL_BYTES, length = line->length;
    const char *roots = line->roots;
    for (int64_t first = 0; first < length; first += span) {
        for (int64_t at = 0; at < (when == NEVER ? 1 : gap); at++) {
            cvec v[8];
            int64_t offset = (first + at) * from.step;
            UNROLLED for (int q = 0; q < radix; q++, offset += gap * from.step) {
                v[q] = (cvec){load(from.re + offset), load(from.im + offset)};
                __asm__("" : "+r"(offset)); /* one moving offset, not a register for each point */
            }
            if (when == BEFORE)
                twiddle(v, radix, roots, at * root_step);
            butterfly(v, radix);
            if (when == AFTER)
                twiddle(v, radix, roots, at * root_step);
            offset = (first + at) * to.step;
            UNROLLED for (int q = 0; q < radix; q++, offset += gap * to.step) {
                store(to.re + offset, v[q].re);
                store(to.im + offset, v[q].im);
                __asm__("" : "+r"(offset));
            }
        }
    }
}

INLINE void pass_with(int radix, int inverse, Points to, Points from, const Signals *line, int64_t span) {
    if (span == radix)
        pass_of(radix, NEVER, to, from, line, span);
    else if (inverse)
        pass_of(radix, BEFORE, to, from, line, span);
    else
        pass_of(radix, AFTER, to, from, line, span);
}

/* The first pass reads the line and the last one writes it. Between them the points are in `work`. */
static void fourier_line(const Signals *line, int inverse) {
    const int64_t other = VECTOR_BYTES;
    const Points data = {line->data + inverse * line->imaginary, line->data + !inverse * line->imaginary, line->step};
    const Points work = {line->work + inverse * other, line->work + !inverse * other, 2 * VECTOR_BYTES};
    int64_t spans[32];
    int passes = 0;
    for (int64_t span = line->length; span > 1; span /= radix_of(span))
        spans[passes++] = span;
    for (int pass = 0; pass < passes; pass++) {
        const Points from = pass == 0 ? data : work, to = pass == passes - 1 ? data : work;
        const int64_t span = spans[inverse ? passes - 1 - pass : pass];
        const int radix = radix_of(span);
        if (radix == 8)
            pass_with(8, inverse, to, from, line, span);
        else if (radix == 5)
            pass_with(5, inverse, to, from, line, span);
        else if (radix == 4)
            pass_with(4, inverse, to, from, line, span);
        else if (radix == 3)
            pass_with(3, inverse, to, from, line, span);
        else
            pass_of(2, NEVER, to, from, line, span);
    }
}

/* Moves the rows to the lanes of `work`, or back. */
static void turn_rows(const Signals *line, int back) {
    for (int64_t column = 0; column < line->length; column += LANES) {
        for (int part = 0; part < 2; part++) {
            char *rows = line->data + column * REAL_BYTES + part * line->imaginary;
            char *lanes = line->work + (2 * column + part) * VECTOR_BYTES;
            transpose_square(back ? rows : lanes, back ? line->step : 2 * VECTOR_BYTES, AS_REAL, back ? lanes : rows,
                             back ? 2 * VECTOR_BYTES : line->step, AS_REAL, LANES, LANES, WRITE);
        }
    }
}

INLINE void twist(const Rows *rows, int back) {
    for (int64_t first = 0; rows->twists && first < rows->line.length; first += LANES) {
        const cvec coarse = load_point(rows->twists, LANES + first / LANES);
        for (int at = 0; at < LANES; at++) {
            cvec factor = times(coarse, load_point(rows->twists, at)), value = load_point(rows->line.work, first + at);
            store_point(rows->line.work, first + at, times(value, back ? conjugate(factor) : factor));
        }
    }
}

static double fourier_rows(const Rows *given, RowsStage stage) {
    const Rows rows = *given;
    char *work = rows.line.work;
    const Signals in_lanes = {work, 2 * VECTOR_BYTES, VECTOR_BYTES, rows.line.length, rows.line.roots, work};
    vec real_squares = {0}, imaginary_squares = {0};
    if (stage != FROM_SPECTRUM) {
        turn_rows(&rows.line, 0);
        twist(&rows, 0);
        fourier_line(&in_lanes, 0);
    }
    for (int64_t at = 0; at < rows.line.length; at++) {
        if (stage == TO_SPECTRUM) {
            const cvec point = scaled(load_point(work, at), rows.scale);
            real_squares = fused(point.re, point.re, real_squares);
            imaginary_squares = fused(point.im, point.im, imaginary_squares);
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
        twist(&rows, 1);
        turn_rows(&rows.line, 1);
    }
    return stage == TO_SPECTRUM ? sum_lanes(real_squares + imaginary_squares) : 0;
}
