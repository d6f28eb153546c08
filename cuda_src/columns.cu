// vol2col:  col[n, c, tap, o] = vol[n, c, o * stride - before + tap * dilation], or 0 outside.
// col2vol is its adjoint, as a gather. Neighbouring threads take neighbours along the width.
#include "elements.cuh"

struct Columns {
    Image vol, col; // col's spatial steps are those of its outputs
    Number tap_step[3];
    struct {
        Divisor input, output, stride;
        Number kernel, dilation, before;
    } axis[3];
    Divisor channels;
    Number count; // of outputs for vol2col, of voxels for col2vol
    Number accumulate;
};

INLINE Element *plane_of(const Image &image, const Divisor &channels, Index plane) {
    const Index channel = channels.split(plane);
    return image.data + (plane * image.batch_step + channel * image.channel_step);
}

#ifdef ITEM_BYTES
KERNEL(4) vol2col(ARGUMENTS Columns p) {
    for (Index index = first_of_thread(); index < p.count; index += threads_in_grid()) {
        Index plane = index, origin[3], offset = 0;
        UNROLLED for (int a = 2; a >= 0; a--) {
            const Index output = p.axis[a].output.split(plane);
            origin[a] = output * p.axis[a].stride.value - p.axis[a].before;
            offset += output * p.col.step[a];
        }
        const Element *__restrict__ vol = plane_of(p.vol, p.channels, plane);
        Element *__restrict__ col = plane_of(p.col, p.channels, plane) + offset;
        for (Index kd = 0; kd < p.axis[0].kernel; kd++) {
            const Index d = origin[0] + kd * p.axis[0].dilation;
            for (Index kh = 0; kh < p.axis[1].kernel; kh++) {
                const Index h = origin[1] + kh * p.axis[1].dilation;
                const bool inside = is_within(d, p.axis[0].input.value) && is_within(h, p.axis[1].input.value);
                const Index row = inside ? d * p.vol.step[0] + h * p.vol.step[1] : 0;
                const Index taps = kd * p.tap_step[0] + kh * p.tap_step[1];
                for (Index kw = 0; kw < p.axis[2].kernel; kw++) {
                    const Index w = origin[2] + kw * p.axis[2].dilation;
                    Element value = {};
                    if (inside && is_within(w, p.axis[2].input.value))
                        value = vol[row + w * p.vol.step[2]];
                    col[taps + kw * p.tap_step[2]] = value;
                }
            }
        }
    }
}
#else
// Finds the entry of col, along one axis, that a tap took from this position. False if it took none.
INLINE bool find_entry(const Columns &p, int a, Index position, Index tap, Index &offset) {
    Index output = position + p.axis[a].before - tap * p.axis[a].dilation;
    if (output < 0 || p.axis[a].stride.split(output) != 0 || output >= p.axis[a].output.value)
        return false;
    offset = tap * p.tap_step[a] + output * p.col.step[a];
    return true;
}

// SUM is Real, or double where there are so many taps that Real would drift.
KERNEL(4) col2vol(ARGUMENTS Columns p) {
    for (Index index = first_of_thread(); index < p.count; index += threads_in_grid()) {
        Index plane = index, position[3], offset = 0;
        UNROLLED for (int a = 2; a >= 0; a--) {
            position[a] = p.axis[a].input.split(plane);
            offset += position[a] * p.vol.step[a];
        }
        const Element *col = plane_of(p.col, p.channels, plane);
        SUM sum = 0;
        Index d, h, w;
        for (Index kd = 0; kd < p.axis[0].kernel; kd++) {
            if (!find_entry(p, 0, position[0], kd, d))
                continue;
            for (Index kh = 0; kh < p.axis[1].kernel; kh++) {
                if (!find_entry(p, 1, position[1], kh, h))
                    continue;
                for (Index kw = 0; kw < p.axis[2].kernel; kw++)
                    sum += find_entry(p, 2, position[2], kw, w) ? widen(col[d + h + w]) : 0;
            }
        }
        store_reals<1>(plane_of(p.vol, p.channels, plane) + offset, {(Real)sum}, p.accumulate);
    }
}
#endif
