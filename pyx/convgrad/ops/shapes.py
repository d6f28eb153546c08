"""Shape arithmetic without arrays, for code that wraps convgrad or cuts its work into pieces."""

from collections.abc import Sequence

from convgrad.ops._options import CHANNELS_LAST, is_sequence, read_ints, read_layout, read_lengths, read_window, shown
from convgrad.ops._types import Ints, Padding, Shape


def channel_axis(layout: str) -> int:
    """Return the channel axis of a batch of images in `layout`, however that is spelled: 1 or -1."""
    return -1 if read_layout(layout) == CHANNELS_LAST else 1


class Window:
    """How a kernel slides over an image, with the options of `conv` read from any of their spellings.

    The methods take spatial sizes, with one length per axis of `kernel`. They only do arithmetic on those, so a
    compiler's symbolic lengths serve as well as ints.

    Parameters
    ----------
    kernel : sequence of ints
        The kernel's 1, 2 or 3 lengths.
    stride, padding, dilation
        As for `conv`.

    Attributes
    ----------
    kernel, stride, dilation : tuple of ints
    span : tuple of ints
        How many cells the dilated kernel reaches across.
    """

    # Pickles must outlive a move of this file. Those of earlier releases name `convgrad.ops.shapes`, which must stay.
    __module__ = "convgrad"

    def __init__(self, kernel: Ints, *, stride: Ints = 1, padding: Padding = 0, dilation: Ints = 1) -> None:
        self.kernel: Shape = read_ints("kernel", kernel)
        axes = len(self.kernel)
        if not 1 <= axes <= 3 or min(self.kernel) < 1:
            raise ValueError(f"kernel is {shown(kernel)}; expected 1, 2 or 3 lengths, each at least 1")
        steps, gaps, before, after, self._same = read_window(axes, stride, padding, dilation)
        self.stride = _in_range("stride", steps, axes, 1)
        self.dilation = _in_range("dilation", gaps, axes, 1)
        self.span = tuple([(taps - 1) * gap + 1 for taps, gap in zip(self.kernel, self.dilation, strict=True)])
        self._padding = tuple(
            zip(_in_range("padding", before, axes, 0), _in_range("padding", after, axes, 0), strict=True)
        )

    def padding(self, size: Sequence[int]) -> tuple[tuple[int, int], ...]:
        """Return the ``(before, after)`` pairs for an input of this size. Only ``"same"`` depends on it."""
        self._expect_axes("size", size)
        if not self._same:
            return self._padding
        totals = [
            max(span - 1 - (length - 1) % step, 0)
            for length, span, step in zip(size, self.span, self.stride, strict=True)
        ]
        return tuple([(total // 2, total - total // 2) for total in totals])

    def output_size(self, size: Sequence[int]) -> Shape:
        """Return the spatial size that `conv` makes of an input of this size."""
        output = []
        for length, pair, span, step in zip(size, self.padding(size), self.span, self.stride, strict=True):
            room = pair[0] + length + pair[1] - span
            if room < 0:
                raise ValueError(
                    f"the kernel {self.kernel} at dilation {self.dilation} is larger than the padded input; "
                    f"expected it to fit the size {tuple(size)} with padding {self.padding(size)}"
                )
            output.append(room // step + 1)
        return tuple(output)

    def input_size(self, output: Sequence[int], size: Ints | None = None) -> Shape:
        """Return the spatial size that `conv_transpose` makes of an `output` of `conv`, given its argument `size`."""
        self._expect_axes("output", output)
        if size is not None:
            chosen = read_lengths("size", size, len(self.kernel))
        elif self._same:
            chosen = tuple([length * step for length, step in zip(output, self.stride, strict=True)])
        else:
            axes = zip(output, self.stride, self.span, self._padding, strict=True)
            chosen = tuple([max((length - 1) * step + span - sum(pair), 0) for length, step, span, pair in axes])
        if self.output_size(chosen) != tuple(output):
            raise ValueError(
                f"size is {chosen}; expected one that this stride, padding and dilation turn into {tuple(output)}"
            )
        return chosen

    def _expect_axes(self, name: str, lengths: Sequence[int]) -> None:
        if not is_sequence(lengths) or len(lengths) != len(self.kernel) or any(length < 0 for length in lengths):
            raise ValueError(f"{name} is {shown(lengths)}; expected a length from 0 for each axis of {self.kernel}")


def _in_range(name: str, value: int | Shape, axes: int, least: int) -> Shape:
    lengths = value if isinstance(value, tuple) else (value,) * axes
    if min(lengths) < least or max(lengths) >= 2**31:
        raise ValueError(f"{name} is {value}; expected at least {least} and under 2^31")
    return lengths
