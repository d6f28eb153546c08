// slice_grad:  dx[start + i * stride] = dy[i] along every axis, and 0 elsewhere. With KIND, it adds to dx.
// Over all of dx it is a copy between any strides, and over none of it a fill with zeros.
//
// A thread writes WIDTH neighbours along axis 0, the fastest of dx, at once.
#include "elements.cuh"

struct SliceAxis {
    FIELDS_OF(SliceAxis); // in arguments.py
};

struct Slice {
    FIELDS_OF(Slice); // in arguments.py
};

// Moves `source` to the entry of dy for this position of dx. False if there is none.
INLINE bool select(const SliceAxis &axis, Index position, Index &source) {
    Index entry = position - axis.start;
    if (entry < 0 || axis.stride.split(entry) != 0 || entry >= axis.selected)
        return false;
    source += entry * axis.dy_step;
    return true;
}

#ifdef KIND
INLINE void put(Element &target, Element value) { target = narrow<Element>(widen(target) + widen(value)); }
#else
INLINE void put(Element &target, Element value) { target = value; }
#endif

KERNEL(4) slice_grad(ARGUMENTS Slice p) {
    for (Index index = first_of_thread(); index < p.packs; index += threads_in_grid()) {
        Index rest = index, row = 0;
        const Index first = p.axis[0].length.split(rest) * WIDTH;
        Index target = first * p.axis[0].dx_step;
        bool row_selected = true;
        UNROLLED for (int a = 1; a < MOST_AXES && a < p.rank; a++) {
            const Index position = p.axis[a].length.split(rest);
            target += position * p.axis[a].dx_step;
            row_selected &= select(p.axis[a], position, row);
        }
        Pack<Element, WIDTH> pack = {};
#ifdef KIND
        pack = load_pack<WIDTH>(p.dx + target);
#endif
        Index source = row;
        if (p.dy_in_packs && row_selected && select(p.axis[0], first, source)) {
            const Pack<Element, WIDTH> values = load_pack<WIDTH>(p.dy + source);
            UNROLLED for (int lane = 0; lane < WIDTH; lane++) put(pack.at[lane], values.at[lane]);
        }
        UNROLLED for (int lane = 0; lane < WIDTH; lane++) {
            source = row;
            if (!p.dy_in_packs && row_selected && select(p.axis[0], first + lane, source))
                put(pack.at[lane], p.dy[source]);
        }
        store_pack(p.dx + target, pack);
    }
}
