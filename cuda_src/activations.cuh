// The activations and their derivatives, with PyTorch's choices at the kinks. NaN passes through each.
//
// A `kind` is an ACT_* value; the compiler is given those from the table in _activations.py. SMOOTH says whether the
// kernel is compiled for the smooth activations (SiLU, hardswish and GELU), or for the ReLUs and none.
#pragma once

#include "elements.cuh"

INLINE Real between_0_and_6(Real t) { return t <= 0 ? 0 : t > 6 ? 6 : t; }

// A ReLU of any kind, or no activation.
INLINE Real rectified_as(int kind, Real slope, Real t) {
    if (kind == ACT_RELU6)
        return between_0_and_6(t);
    return kind == ACT_NONE || !(t <= 0) ? t : kind == ACT_RELU ? 0 : slope * t;
}

// Whether its derivative is 1. That goes by the rounded argument, so that it agrees with the output.
// At a NaN that is so for a plain ReLU alone.
INLINE bool passes(int kind, Real t) {
    const Real rounded = widen(narrow<Element>(t));
    return kind == ACT_RELU ? !(rounded <= 0) : rounded > 0 && (kind != ACT_RELU6 || rounded < 6);
}

// A smooth activation is t * share(t), where the share is a distribution function.
INLINE Real share_of(int kind, Real t) {
    if (kind == ACT_HARDSWISH)
        return between_0_and_6(t + 3) * (Real)(1.0 / 6);
    return kind == ACT_SILU ? 1 / (1 + exp(-t)) : erfc(t * (Real)-0.7071067811865476) / 2;
}

// dy times its derivative at t.
INLINE Real smooth_activation_grad(int kind, Real t, Real dy) {
    if (kind == ACT_HARDSWISH)
        return t <= -3 ? 0 : t >= 3 ? dy : dy * (t * (Real)(1.0 / 3) + (Real)0.5);
    const Real share = share_of(kind, t);
    const Real density = kind == ACT_SILU ? share * (1 - share) : exp(t * t / -2) * (Real)0.3989422804014327;
    return dy * (t * density + share);
}

INLINE Real activate(int kind, Real slope, Real t) {
    return SMOOTH ? t * share_of(kind, t) : rectified_as(kind, slope, t);
}
