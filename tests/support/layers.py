"""Convolution layers just big enough to cross the kernels' seams: blocks, channel chunks, runs of a sum and cuts."""

from dataclasses import dataclass

from support.reference import Window


@dataclass(frozen=True)
class Layer:
    x: tuple
    w: tuple
    stride: int | tuple = 1
    padding: int | tuple | str = 0
    dilation: int | tuple = 1
    padding_mode: str | None = None

    @property
    def geometry(self):
        border = {"padding_mode": self.padding_mode} if self.padding_mode else {}
        return {"stride": self.stride, "padding": self.padding, "dilation": self.dilation} | border

    @property
    def groups(self):
        return self.x[1] // self.w[1]

    @property
    def options(self):
        return self.geometry | {"groups": self.groups}

    @property
    def window(self):
        return Window(self.x[2:], self.w[2:], **self.geometry)

    @property
    def y(self):
        return (self.x[0], self.w[0], *self.window.output)


DENSE_LAYERS = {
    "stride 2": Layer((2, 19, 29, 31), (37, 19, 3, 3), stride=2, padding=1),
    "stride above the kernel": Layer((2, 18, 23, 41), (21, 18, 2, 2), stride=(3, 4), padding=((0, 1), (3, 2))),
    "stride and dilation": Layer((2, 17, 25, 27), (18, 17, 3, 4), stride=(2, 3), padding=(4, 5), dilation=(2, 2)),
    "many blocks per image": Layer((1, 9, 67, 71), (17, 9, 2, 3), padding="same"),
    "many images per block": Layer((67, 21, 3, 5), (23, 21, 2, 2), padding=1),
    "many channel chunks": Layer((2, 150, 7, 9), (139, 150, 3, 2), stride=(2, 1), padding=1),
    "one long row": Layer((1, 10, 9001), (19, 10, 4), stride=2, padding=((5, 2),)),
    "one long column": Layer((1, 9, 3001, 1), (17, 9, 4, 1), padding=(2, 0)),
    "over 512 taps": Layer((1, 2, 31, 33), (17, 2, 23, 25), padding=3),
    "volume at stride 2": Layer((2, 11, 11, 13, 15), (20, 11, 3, 3, 3), stride=2, padding=1),
    "padding above the kernel": Layer((2, 17, 5, 6), (18, 17, 2, 3), padding=((9, 4), (5, 21))),
    "one output": Layer((9, 21, 6, 7), (35, 21, 7, 7), padding=((1, 0), (0, 1)), stride=(1, 2)),
    "patches": Layer((2, 3, 50, 67), (37, 3, 16, 16), stride=16),
    "over 1024 phases": Layer((2, 1, 75, 71), (2, 1, 37, 35), stride=(37, 35)),
    "padded patches": Layer((2, 45, 26, 23), (27, 45, 4, 5), stride=(4, 6), padding=(2, 3)),
    "large filter on few pixels": Layer((1, 139, 9, 13), (53, 139, 3, 5), stride=4, padding=1),
    "two wide groups": Layer((2, 38, 13, 15), (42, 19, 3, 3), stride=(1, 2), padding=1),
}
POINTWISE_LAYERS = {
    "1x1": Layer((3, 37, 23, 25), (70, 37, 1, 1)),
    "1x1 in whole vectors": Layer((2, 64, 16, 32), (32, 64, 1, 1)),
    "1x1 over 512 channels": Layer((2, 531, 5, 7), (67, 531, 1, 1)),
    "1x1 to over 512 channels": Layer((2, 21, 5, 7), (541, 21, 1, 1)),
    "1x1 at stride 2": Layer((2, 35, 27, 30), (41, 35, 1, 1), stride=2),
    "1x1 padded": Layer((2, 20, 5, 9, 11), (19, 20, 1, 1, 1), stride=(1, 2, 1), padding=(1, 1, 2)),
    "1x1 in groups": Layer((2, 51, 301), (60, 17, 1)),
    "1x1 on single pixels": Layer((131, 45, 1, 1), (50, 45, 1, 1)),
}
FEW_CHANNEL_LAYERS = {
    "colour stem": Layer((2, 3, 45, 51), (35, 3, 7, 7), stride=2, padding=3),
    "grey volume": Layer((1, 1, 13, 15, 19), (24, 1, 3, 3, 3), padding=1),
    "three outputs": Layer((2, 21, 37, 43), (3, 21, 3, 3), padding=1),
    "one output by 1x1": Layer((2, 33, 31, 35), (1, 33, 1, 1)),
    "five outputs at stride 2": Layer((2, 6, 41, 77), (5, 6, 4, 5), stride=2, padding="same"),
    "one channel": Layer((3, 1, 97, 101), (1, 1, 5, 4), padding="same", dilation=(1, 2)),
    "stereo signal": Layer((2, 2, 10007), (2, 2, 9), padding=4),
    "two outputs of over 1024 inputs": Layer((2, 1061, 5, 11), (2, 1061, 3, 2), stride=(2, 1), padding=(1, 0)),
    "filter bank": Layer((2, 1, 3500), (141, 1, 301), stride=64, padding=100),
    "two inputs dilated": Layer((1, 2, 43, 131), (45, 2, 4, 5), padding=(9, 0), dilation=7),
}
GROUPED_LAYERS = {
    "groups of 2": Layer((2, 70, 13, 17), (70, 2, 3, 3), padding=1),
    "groups of 4 at stride 2": Layer((2, 68, 19, 21), (68, 4, 3, 3), stride=2, padding=1),
    "groups of 8": Layer((2, 256, 9, 11), (256, 8, 3, 3), padding=1),
    "groups of 3 to 5": Layer((2, 57, 211), (95, 3, 5), padding=3, dilation=2),
    "groups of 4 to 1": Layer((1, 72, 5, 9, 10), (18, 4, 2, 3, 3), padding="same"),
    "groups over many blocks": Layer((1, 32, 53, 57), (32, 2, 3, 3), padding=1),
    "three groups of 4": Layer((2, 12, 25, 37), (12, 4, 3, 3), padding=1),
}
DEPTHWISE_LAYERS = {
    "depthwise 3x3": Layer((2, 37, 23, 37), (37, 1, 3, 3), padding=1),
    "depthwise 3x3 at stride 2": Layer((2, 35, 26, 39), (35, 1, 3, 3), stride=2, padding=1),
    "depthwise 5x5": Layer((1, 24, 21, 35), (24, 1, 5, 5), padding=2),
    "depthwise 5x5 at stride 2": Layer((2, 19, 22, 36), (19, 1, 5, 5), stride=2, padding="same"),
    "depthwise 7x7": Layer((1, 33, 19, 21), (33, 1, 7, 7), padding=3),
    "depthwise 7x7 at stride 2": Layer((1, 17, 23, 41), (17, 1, 7, 7), stride=2, padding=3),
    "depthwise at stride 3": Layer((2, 18, 20, 59), (18, 1, 4, 2), stride=3, padding=((2, 0), (1, 3))),
    "depthwise dilated": Layer((1, 20, 27, 33), (20, 1, 3, 3), padding="same", dilation=(3, 2)),
    "depthwise times 2": Layer((2, 19, 15, 21), (38, 1, 3, 3), padding=1),
    "depthwise times 3 at stride 2": Layer((2, 7, 25, 43), (21, 1, 3, 5), stride=2, padding=2),
    "depthwise times 17": Layer((1, 3, 19, 23), (51, 1, 3, 3)),
    "depthwise wide pixels": Layer((2, 583, 9, 10), (583, 1, 3, 3), padding=1),
    "depthwise tiny planes": Layer((19, 147, 3, 4), (147, 1, 3, 3), padding=1),
    "depthwise large planes": Layer((1, 5, 131, 149), (5, 1, 3, 3), padding=1),
    "depthwise colour": Layer((2, 3, 11, 77), (3, 1, 3, 3), padding=1),
    "depthwise colour and alpha": Layer((1, 4, 9, 101), (4, 1, 2, 3)),
    "depthwise stereo": Layer((3, 2, 4099), (2, 1, 5), padding=2),
    "depthwise pairs at stride 2": Layer((2, 2, 23, 45), (2, 1, 3, 4), stride=2, padding=(1, 2)),
    "depthwise pairs in a volume": Layer((2, 2, 5, 9, 37), (2, 1, 2, 3, 3), padding="same", dilation=(1, 1, 2)),
    "depthwise patches": Layer((2, 37, 35, 31), (37, 1, 4, 5), stride=(4, 5), padding=(2, 3)),
    "depthwise on mostly padding": Layer((5, 70, 3, 4), (70, 1, 5, 7), padding=(2, 3)),
    "depthwise signal": Layer((1, 17, 4999), (17, 1, 11), padding=((10, 0),)),
    "depthwise volume": Layer((1, 18, 7, 13, 19), (18, 1, 3, 3, 3), padding=1),
    "depthwise volume at stride 2": Layer((2, 17, 7, 11, 21), (17, 1, 3, 5, 5), stride=(1, 2, 2), padding=(1, 2, 2)),
}
WINOGRAD_LAYERS = {
    "3x3": Layer((2, 35, 27, 29), (41, 35, 3, 3), padding=1),
    "3x3 unpadded": Layer((1, 48, 34, 38), (32, 48, 3, 3)),
    "3x3 padded unevenly": Layer((2, 33, 19, 22), (34, 33, 3, 3), padding=((0, 3), (4, 1))),
    "3x3 on small images": Layer((9, 70, 7, 7), (83, 70, 3, 3), padding=1),
    "3x3 dilated": Layer((1, 36, 31, 35), (33, 36, 3, 3), padding="same", dilation=(2, 3)),
    "3x3 in groups": Layer((1, 66, 23, 25), (72, 33, 3, 3), padding=1),
    "5x5": Layer((1, 33, 23, 27), (35, 33, 5, 5), padding=2),
    "3x3x3": Layer((1, 33, 5, 13, 14), (34, 33, 3, 3, 3), padding=1),
    "2x3x3": Layer((1, 32, 4, 15, 17), (37, 32, 2, 3, 3), padding=(0, 1, 1)),
    "3 along a signal": Layer((2, 45, 701), (39, 45, 3), padding=1),
    "1x5": Layer((1, 34, 17, 43), (40, 34, 1, 5), padding="same"),
    "7x3": Layer((1, 32, 21, 26), (33, 32, 7, 3), padding="same"),
}
# Winograd's method takes these axes in parts. Their transformed filters fit any L2, or the choice would follow it.
# So would that for the first, if its padding let the direct sum read it in place.
PARTED_LAYERS = {
    "5x5 at stride 2": Layer((3, 48, 48, 48), (48, 48, 5, 5), stride=2, padding=((2, 1), (1, 7))),
    "7x1": Layer((2, 61, 50, 11), (63, 61, 7, 1), padding=(3, 0)),
    "11 dilated along a signal": Layer((2, 77, 401), (79, 77, 11), padding="same", dilation=3),
}
MEDIUM_LAYERS = (
    DENSE_LAYERS | POINTWISE_LAYERS | FEW_CHANNEL_LAYERS | GROUPED_LAYERS | DEPTHWISE_LAYERS | WINOGRAD_LAYERS
)

# One layer of each kernel family, for checks too dear to run on them all.
FAMILY_LAYERS = {
    name: MEDIUM_LAYERS[name]
    for name in (
        *("stride 2", "1x1", "three outputs", "two outputs of over 1024 inputs", "large filter on few pixels"),
        *("groups of 2", "depthwise 3x3", "3x3", "5x5", "3x3x3", "depthwise pairs in a volume"),
    )
}

# One layer for each of Winograd's schemes, which it takes on every instruction set.
SCHEME_LAYERS = {
    "F(4x4, 3x3)": Layer((2, 45, 19, 23), (47, 45, 3, 3), padding=1),
    "F(2x2, 3x3)": Layer((5, 77, 6, 6), (75, 77, 3, 3), padding=1),
    "F(2x2, 5x5)": Layer((1, 61, 15, 18), (59, 61, 5, 5), padding=2),
    "F(4, 3)": Layer((2, 77, 103, 2), (75, 77, 3, 1), padding=(1, 0)),
    "F(2, 5)": Layer((2, 93, 201), (95, 93, 5), padding=4, dilation=2),
}

BORDERS = ("reflect", "symmetric", "edge", "wrap")

# The Fourier scheme takes these on every instruction set.
FOURIER_LAYERS = {
    "long signal": Layer((1, 2, 30011), (2, 1, 901), padding=((900, 17),)),
    "long signals mixed": Layer((3, 2, 7001), (3, 2, 1500), padding=300),
    "wide image": Layer((1, 1, 211, 530), (1, 1, 27, 34), padding="same"),
    "wide colour": Layer((2, 3, 75, 130), (3, 1, 31, 29), padding=((3, 30), (14, 14))),
    "wide volume": Layer((1, 1, 23, 50, 67), (1, 1, 8, 13, 11), padding="same"),
}

# In float32, y and dx pass the size from which stores bypass the cache.
STREAMING_LAYERS = {
    "1x1": Layer((2, 32, 192, 192), (32, 32, 1, 1)),
    "1x1 at stride 2": Layer((1, 19, 347, 353), (5, 19, 1, 1), stride=2),
    "few inputs": Layer((2, 2, 181, 187), (35, 2, 2, 2)),
    "depthwise": Layer((2, 48, 150, 160), (48, 1, 1, 3), padding="same"),
}
