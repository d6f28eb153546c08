"""Layers kept out of all tuning, to show whether the planner's rules are general.

They run only in the suite `held_out`. Never tune on them: a layer that has guided a change belongs in
layers.py, and needs a replacement here.
"""

from benchmarks.workloads.layers import Conv

HELD_OUT = (
    Conv("alexnet_conv2", "other", (16, 64, 27, 27), (192, 64, 5, 5), padding=2),
    Conv("inception3_stem", "3x3", (8, 80, 73, 73), (192, 80, 3, 3)),
    Conv("inception3_1x7", "other", (16, 160, 17, 17), (160, 160, 1, 7), padding=(0, 3)),
    Conv("deeplab_dilated", "3x3", (8, 256, 33, 33), (256, 256, 3, 3), padding=2, dilation=2),
    Conv("hrnet_w18", "3x3", (16, 18, 64, 48), (18, 18, 3, 3), padding=1),
    Conv("efficientnet_dw5", "depthwise", (16, 240, 28, 28), (240, 1, 5, 5), padding=2, groups=240),
    Conv("mobilenet3_dw5_down", "depthwise", (16, 72, 56, 56), (72, 1, 5, 5), stride=2, padding=2, groups=72),
    Conv("shufflenet2_pointwise", "other", (32, 58, 28, 28), (58, 58, 1, 1)),
    Conv("regnety_grouped", "other", (16, 216, 28, 28), (216, 24, 3, 3), padding=1, groups=9),
    Conv("wav2vec2_encoder", "other", (4, 512, 1599), (512, 512, 3), stride=2),
    Conv("conformer_dw31", "depthwise", (16, 256, 499), (256, 1, 31), padding=15, groups=256),
    Conv("r2plus1d_stem", "other", (2, 3, 16, 112, 112), (45, 3, 1, 7, 7), stride=(1, 2, 2), padding=(0, 3, 3)),
)
