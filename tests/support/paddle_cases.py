"""Cases in Paddle's conventions. A file given to --shapes is this dict as JSON."""

import json

import pytest


def conv(source, op, x_shape, w_shape, **attributes):
    rank = len(x_shape) - 2
    defaults = {"stride": [1] * rank, "padding": [0] * rank, "dilation": [1] * rank, "groups": 1}
    defaults |= {"padding_algorithm": "EXPLICIT", "data_format": "NCHW" if rank == 2 else "NCDHW"}
    return {"source": source, "op": op, "x_shape": x_shape, "w_shape": w_shape} | defaults | attributes


def slice_of(source, x_shape, axes, starts, ends, decrease_axis=()):
    bounds = {"axes": axes, "starts": starts, "ends": ends, "decrease_axis": list(decrease_axis)}
    return {"source": source, "x_shape": x_shape} | bounds


def prelu(source, x_shape, alpha_shape, mode, data_format="NCHW"):
    return {"source": source, "x_shape": x_shape, "alpha_shape": alpha_shape, "mode": mode, "data_format": data_format}


BUILT_IN_CASES = {
    "conv": [
        conv("wide 3x3", "conv2d", [2, 35, 17, 19], [37, 35, 3, 3], padding=[1, 1]),
        conv("uneven padding", "conv2d", [3, 6, 9, 11], [8, 3, 2, 3], stride=[2, 3], padding=[0, 2, 3, 1], groups=2),
        conv("dilated", "conv2d", [2, 12, 13, 5], [7, 5, 3, 2], dilation=[2, 3], padding=[1, 2], data_format="NHWC"),
        conv("SAME, even kernel", "conv2d", [2, 3, 8, 9], [4, 3, 4, 2], stride=[1, 2], padding_algorithm="SAME"),
        conv("SAME, dilated", "conv2d", [1, 2, 9, 9], [3, 2, 3, 3], dilation=[2, 2], padding_algorithm="SAME"),
        conv("VALID", "conv2d", [2, 3, 8, 9], [4, 3, 3, 3], padding=[5, 5], padding_algorithm="VALID"),
        conv("depthwise", "depthwise_conv2d", [2, 19, 11, 13], [19, 1, 5, 5], padding=[2, 2], groups=19),
        conv("times 3", "depthwise_conv2d", [2, 9, 8, 4], [12, 1, 3, 3], stride=[2, 1], groups=4, data_format="NHWC"),
        conv("volume", "conv3d", [2, 4, 5, 6, 7], [6, 2, 2, 3, 3], stride=[1, 2, 2], padding=[1, 0, 1], groups=2),
        conv("SAME volume", "conv3d", [1, 5, 6, 7, 3], [4, 3, 2, 3, 4], padding_algorithm="SAME", data_format="NDHWC"),
    ],
    "slice": [
        slice_of("crop", [4, 9, 11], [1, 2], [2, 3], [7, 10]),
        slice_of("from the end", [4, 9, 11], [-1, 0], [-4, -50], [1000, -1]),
        slice_of("one axis dropped", [4, 9, 11], [0, 2], [3, 1], [4, 6], [0]),
        slice_of("every axis dropped", [4, 9], [0, 1], [2, 5], [3, 6], [0, 1]),
    ],
    "prelu": [
        prelu("one slope", [3, 5, 7], [1], "all"),
        prelu("channels", [2, 19, 5, 7], [19], "channel"),
        prelu("channels last", [2, 5, 7, 19], [19], "channel", "NHWC"),
        prelu("elements", [4, 3, 5], [1, 3, 5], "element"),
    ],
}


def parametrize_cases(metafunc):
    """A `conv_case`, `slice_case` or `prelu_case` argument runs over that section of the table and of --shapes."""
    sections = [section for section in BUILT_IN_CASES if f"{section}_case" in metafunc.fixturenames]
    if not sections:
        return
    path = metafunc.config.getoption("shapes")
    from_file = json.loads(path.read_text()) if path else {}
    if unknown := from_file.keys() - BUILT_IN_CASES.keys():
        raise pytest.UsageError(f"{path} has the sections {sorted(unknown)}; expected only {sorted(BUILT_IN_CASES)}")
    for section in sections:
        cases = BUILT_IN_CASES[section] + from_file.get(section, [])
        metafunc.parametrize(f"{section}_case", cases, ids=[case["source"] for case in cases])
