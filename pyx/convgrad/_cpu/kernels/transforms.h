/* Winograd's transforms, one tile at a time, with channels in the lanes; simd.h gives the formulas and operands.
 *
 * A tile is transformed line by line: down its columns, and then across its rows. Along a line, F(m, r) treats the
 * filter and the outputs as polynomials, known by their values at m + r - 1 points, in this order:
 *
 *     6 points   0, +NEAR, -NEAR, +FAR, -FAR, infinity      F(4, 3) and F(2, 5)
 *     4 points   0, +1, -1, infinity                        F(2, 3)
 *     3 points   0, +1, infinity                            F(2, 2)
 *
 * NEAR and FAR are exact in binary, and give less rounding error than the customary 1 and 2. F(2, 1) needs no
 * transform: its points are the pixels themselves.
 *
 * F(4, 3) lets a cell's rounding error reach outputs that do not read it, and F(2, 3) does not. So a line can be split
 * into two of F(2, 3), at points that let both use the filter as it was transformed for F(4, 3). It then has 8 slots:
 *
 *     slot                               0    1      2      3     4     5     6     7
 *     first half,  d0..d3 -> y0, y1      0  +NEAR  -NEAR                     inf
 *     second half, d2..d5 -> y2, y3                       +FAR  -FAR   inf          0
 */

#define MAX_SLOTS 8 /* in a transformed line */
#define MAX_TAPS 5

#define NEAR ((real)0.625)
#define FAR ((real)1.5)

/* to = B' d. Row i of B' holds the coefficients of the product of (t - p) over all finite points p but the i-th. */
INLINE void input_line(vec *to, const vec *d, int points) {
    if (points == 3) {
        to[0] = d[1] - d[0];
        to[1] = d[1];
        to[2] = d[2] - d[1];
    } else if (points == 4) {
        to[0] = d[2] - d[0];
        to[1] = d[2] + d[1];
        to[2] = d[2] - d[1];
        to[3] = d[3] - d[1];
    } else {
        const real near2 = NEAR * NEAR, far2 = FAR * FAR;
        vec near_even = d[4] - far2 * d[2], near_odd = d[3] - far2 * d[1];
        vec far_even = d[4] - near2 * d[2], far_odd = d[3] - near2 * d[1];
        to[0] = near_even - near2 * (d[2] - far2 * d[0]);
        to[1] = near_even + NEAR * near_odd;
        to[2] = near_even - NEAR * near_odd;
        to[3] = far_even + FAR * far_odd;
        to[4] = far_even - FAR * far_odd;
        to[5] = (d[5] - far2 * d[3]) - near2 * near_odd;
    }
}

/* 1 over that product's value at the i-th point: the denominator of Lagrange's formula, which goes into G. */
INLINE double point_scale(int i, int points) {
    const double near2 = (double)NEAR * NEAR, far2 = (double)FAR * FAR;
    if (i == points - 1)
        return 1;
    if (points <= 4)
        return i == 0 ? -1 : points == 4 ? 0.5 : 1;
    if (i == 0)
        return 1 / (near2 * far2);
    return i < 3 ? 1 / (2 * near2 * (near2 - far2)) : 1 / (2 * far2 * (far2 - near2));
}

/* The positive point of a pair +t, -t. */
INLINE real pair_point(int pair, int points) { return points <= 4 ? 1 : pair == 0 ? NEAR : FAR; }

/* to = A c, or G c before its scaling: the values at the points of the polynomial with these `length` coefficients.
 * A pair of points shares the even and the odd part. The value at infinity is the leading coefficient. */
INLINE void evaluate_line(vec *to, const vec *c, int length, int points) {
    to[0] = c[0];
    UNROLLED for (int pair = 0; pair < (points - 1) / 2; pair++) {
        real t = pair_point(pair, points);
        vec even = c[0], odd = c[1];
        if (length > 2)
            even += t * t * c[2];
        if (length > 3)
            odd += t * t * c[3];
        if (length > 4)
            even += t * t * t * t * c[4];
        to[2 * pair + 1] = even + t * odd;
        to[2 * pair + 2] = even - t * odd;
    }
    to[points - 1] = c[length - 1];
}

/* to = A' v, or G' v after its scaling: the transpose of evaluate_line. */
INLINE void evaluate_transposed_line(vec *to, const vec *v, int length, int points) {
    to[0] = v[0];
    to[length - 1] = v[points - 1];
    UNROLLED for (int pair = 0; pair < (points - 1) / 2; pair++) {
        vec even = v[2 * pair + 1], odd = even;
        if (points > 3)
            even += v[2 * pair + 2], odd -= v[2 * pair + 2];
        real power = 1;
        UNROLLED for (int i = 0; i < length; i++) {
            vec term = power * (i % 2 ? odd : even);
            to[i] = pair == 0 && i > 0 && i < length - 1 ? term : to[i] + term;
            power *= pair_point(pair, points);
        }
    }
}

/* The input transform of F(2, 3) for half `which` of a split line, from d[0..3], at 0, +-t and infinity. The factors
 * undo those that the filter got for 6 points. */
INLINE void input_half(vec *zero, vec *pair, vec *infinity, const vec *d, int which) {
    const double t = pair_point(which, 6), scale = 1 / (2 * t * t * point_scale(2 * which + 1, 6));
    *zero = (real)(1 / point_scale(0, 6)) * (d[0] - (real)(1 / (t * t)) * d[2]);
    pair[0] = (real)scale * (d[2] + (real)t * d[1]);
    pair[1] = (real)scale * (d[2] - (real)t * d[1]);
    *infinity = d[3] - (real)(t * t) * d[1];
}

/* FROM_INPUT or TO_OUTPUT of a split line, with the slots as drawn above. */
INLINE void split_line(vec *to, const vec *from, Stage stage) {
    if (stage == FROM_INPUT) {
        input_half(&to[0], &to[1], &to[6], from, 0);
        input_half(&to[7], &to[3], &to[5], from + 2, 1);
    } else {
        to[0] = from[0] + (from[1] + from[2]);
        to[1] = from[6] + NEAR * (from[1] - from[2]);
        to[2] = from[7] + (from[3] + from[4]);
        to[3] = from[5] + FAR * (from[3] - from[4]);
    }
}

/* F(m, r) along one axis. It is a constant wherever it is used. */
typedef struct {
    int points; /* m + r - 1 */
    int taps;   /* r */
    int slots;  /* values in the transformed line: `points`, or 2 more if it is split */
} Line;

/* The length of a line on the stage's untransformed side: of inputs, of taps or of outputs. */
INLINE int spatial_length(Line line, Stage stage) {
    if (stage == FROM_INPUT)
        return line.points;
    return stage == FROM_FILTER || stage == TO_FILTER ? line.taps : line.points - line.taps + 1;
}

INLINE int is_inverse(Stage stage) { return stage == TO_OUTPUT || stage == TO_FILTER; }
INLINE int length_before(Line line, Stage stage) {
    return is_inverse(stage) ? line.slots : spatial_length(line, stage);
}
INLINE int length_after(Line line, Stage stage) { return is_inverse(stage) ? spatial_length(line, stage) : line.slots; }

/* With one tap, each output has its own product. The filter is copied to every point, and its gradient is their sum. */
INLINE void single_tap_line(vec *to, const vec *from, int points, Stage stage) {
    UNROLLED for (int i = 0; i < points; i++) {
        if (stage == TO_FILTER)
            to[0] = i ? to[0] + from[i] : from[0];
        else
            to[i] = from[stage == FROM_FILTER ? 0 : i];
    }
}

/* One stage along one line. TO_FILTER scales `from` in place. */
INLINE void transform_line(vec *to, vec *from, Line line, Stage stage) {
    if (line.taps == 1) {
        single_tap_line(to, from, line.points, stage);
        return;
    }
    UNROLLED for (int i = 0; i < line.points; i++) {
        if (stage == TO_FILTER)
            from[i] *= (real)point_scale(i, line.points);
    }
    if (line.slots > line.points)
        split_line(to, from, stage);
    else if (stage == FROM_INPUT)
        input_line(to, from, line.points);
    else if (is_inverse(stage))
        evaluate_transposed_line(to, from, spatial_length(line, stage), line.points);
    else
        evaluate_line(to, from, spatial_length(line, stage), line.points);
    UNROLLED for (int i = 0; i < line.points; i++) {
        if (stage == FROM_FILTER)
            to[i] *= (real)point_scale(i, line.points);
    }
}

/* Returns 0 if the stage is TO_OUTPUT and a result is not finite. */
INLINE int transform_tile(const Transform *given, Line down, Line across, Stage stage) {
    const Transform t = *given;
    lane_ints seen = {0};
    for (int64_t offset = 0; offset < t.vectors * VECTOR_BYTES; offset += VECTOR_BYTES) {
        vec after_columns[MAX_SLOTS][MAX_SLOTS], line[MAX_SLOTS], result[MAX_SLOTS];
        const char *from = t.from + offset;
        char *to = t.to + offset;

        /* Down each column. */
        UNROLLED for (int c = 0; c < length_before(across, stage); c++) {
            UNROLLED for (int r = 0; r < length_before(down, stage); r++) line[r] = load(from + r * t.from_row);
            transform_line(result, line, down, stage);
            UNROLLED for (int r = 0; r < length_after(down, stage); r++) after_columns[r][c] = result[r];
            from += t.from_column;
            KEEP_MOVING(from);
        }

        /* Across each row, and store it. */
        UNROLLED for (int r = 0; r < length_after(down, stage); r++) {
            transform_line(result, after_columns[r], across, stage);
            UNROLLED for (int c = 0; c < length_after(across, stage); c++) {
                if (stage == TO_OUTPUT && spatial_length(across, stage) == 2 && t.adds)
                    result[c] += load(to + c * t.to_column);
                store(to + c * t.to_column, result[c]);
                if (stage == TO_OUTPUT)
                    seen = note_non_finite(seen, result[c]);
            }
            to += t.to_row;
            KEEP_MOVING(to);
        }
    }
    return stage != TO_OUTPUT || saw_only_finite(seen);
}

/* An axis with 0 taps is not transformed, and has one entry. */
INLINE Line line_of(int outputs, int taps, int split) {
    return taps ? (Line){outputs + taps - 1, taps, outputs + taps - 1 + 2 * split} : (Line){1, 1, 1};
}

/* Turns the stage, and whether the tile is split, into constants. */
INLINE int transform_of_shape(const Transform *t, Stage stage, int outputs, int row_taps, int column_taps) {
    const Line down = line_of(outputs, row_taps, 0), across = line_of(outputs, column_taps, 0);
    if (outputs == 4 && t->split) {
        const Line split_down = line_of(4, row_taps, 1), split_across = line_of(4, 3, 1);
        return stage == FROM_INPUT ? transform_tile(t, split_down, split_across, FROM_INPUT)
                                   : transform_tile(t, split_down, split_across, TO_OUTPUT);
    }
    switch (stage) {
    case FROM_INPUT:
        return transform_tile(t, down, across, FROM_INPUT);
    case FROM_FILTER:
        return transform_tile(t, down, across, FROM_FILTER);
    case FROM_OUTPUT:
        return transform_tile(t, down, across, FROM_OUTPUT);
    case TO_OUTPUT:
        return transform_tile(t, down, across, TO_OUTPUT);
    default:
        return transform_tile(t, down, across, TO_FILTER);
    }
}

/* The shapes that are compiled, as (outputs, row_taps, column_taps). The table's first index is outputs / 4. */
// clang-format off
#define SHAPES(EACH)                                                                                                   \
    EACH(4, 0, 3) EACH(4, 3, 3) EACH(2, 0, 1) EACH(2, 0, 2) EACH(2, 0, 3) EACH(2, 0, 5) EACH(2, 5, 5)                  \
    EACH(2, 1, 1) EACH(2, 1, 2) EACH(2, 1, 3) EACH(2, 2, 2) EACH(2, 2, 3) EACH(2, 3, 3)
#define DEFINE_SHAPE(outputs, rows, columns)                                                                           \
    static int transform_##outputs##rows##columns(const Transform *t, Stage stage) {                                   \
        return transform_of_shape(t, stage, outputs, rows, columns);                                                   \
    }
#define LIST_SHAPE(outputs, rows, columns) [outputs / 4][rows][columns] = transform_##outputs##rows##columns,
SHAPES(DEFINE_SHAPE)
static int (*const transforms[2][MAX_TAPS + 1][MAX_TAPS + 1])(const Transform *, Stage) = {SHAPES(LIST_SHAPE)};
// clang-format on

/* Returns 0 if a TO_OUTPUT result is not finite. */
static int transform(const Transform *t, Stage stage) {
    assert(t->to && t->from && (t->outputs == 2 || t->outputs == 4));
    assert(0 <= t->row_taps && t->row_taps <= t->column_taps && t->column_taps <= MAX_TAPS);
    assert(transforms[t->outputs / 4][t->row_taps][t->column_taps]);
    assert(!(t->outputs == 4 && t->split) || stage == FROM_INPUT || stage == TO_OUTPUT);
    return transforms[t->outputs / 4][t->row_taps][t->column_taps](t, stage);
}
