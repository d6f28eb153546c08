"""The fields of every struct that a kernel is given. `FIELDS_OF(Name)` in cuda_src expands to their declarations.

A step or an offset counts elements, not bytes. Spatial axes come in threes: depth, height and width. A pack is the
WIDTH neighbouring elements that a thread moves at once, and a piece is one block's share of the work.
"""

from typing import Any

from convgrad._gpu.runtime.structs import DOUBLE, NUMBER, Array, Constants, Struct, pointer
from convgrad._gpu.runtime.views import View, kind_of


def _divisor_fields(value: int, constants: Constants) -> dict[str, Any]:
    shift = (value - 1).bit_length()
    multiplier = (((1 << shift) - value) << constants["INDEX_BITS"]) // value + 1
    as_signed = multiplier - (multiplier >> 63 << 64)
    return dict(value=value, multiplier=as_signed, shift=shift)


def _image_fields(view: View, _: Constants) -> dict[str, Any]:
    return dict(data=view, batch_step=view.steps[0], channel_step=view.steps[1], step=view.steps[2:])


def _vector_fields(view: View, _: Constants) -> dict[str, Any]:
    return dict(data=view, kind=kind_of(view.dtype), step=view.steps[0])


# ---- Parts that many kernels share

# indices.cuh. A count that the kernel divides by. It is given as its value.
DIVISOR = Struct("Divisor", _divisor_fields, value=NUMBER, multiplier=NUMBER, shift=NUMBER)

# indices.cuh. Nested loops over ARRAYS arrays at once; `views.walk` makes its fields.
WALK = Struct(
    "Walk",
    count=NUMBER,  # the product of the lengths
    rank=NUMBER,  # the axes in use
    axis=Array(Struct(length=DIVISOR, step=Array(NUMBER, "ARRAYS")), "MOST_AXES", may_be_short=True),  # fastest first
)

# elements.cuh. [batch, channel, depth, height, width]. It is given as a View.
IMAGE = Struct(
    "Image", _image_fields, data=pointer("Element"), batch_step=NUMBER, channel_step=NUMBER, step=Array(NUMBER, 3)
)

# elements.cuh. One axis, of any floating type; `kind` has the values of KIND. It is given as a View.
VECTOR = Struct("Vector", _vector_fields, data=pointer("void"), kind=NUMBER, step=NUMBER)

# epilogue.cuh
EPILOGUE = Struct(
    "Epilogue",
    bias=VECTOR,  # for each channel of the result; its data may be null
    accumulate=NUMBER,  # whether to add to what the result holds
    slope=DOUBLE,  # of a leaky ReLU
)

# phases.cuh. One axis of a window.
PHASES = Struct(
    "Phases",
    period=DIVISOR,  # the stride
    common=DIVISOR,  # the greatest common divisor of the stride and the dilation
    tap_period=DIVISOR,  # stride / common: how far apart the taps of one phase are
    inverse=NUMBER,  # of dilation / common, modulo tap_period
    kernel=NUMBER,  # taps
    dilation=NUMBER,
    lead=NUMBER,  # cells of padding before the input
)

# sweep.cuh. Array 0 is the slot.
SWEEP = Struct(
    "Sweep",
    kept=WALK.of("ARRAYS"),  # the axes that pick the slot, in packs
    summed=WALK.of("ARRAYS"),  # the others, in packs
    kept_blocks=DIVISOR,  # blocks that cover the kept axes
    pieces=NUMBER,  # kept_blocks times the cuts of the summed axes
    cut_length=NUMBER,  # in packs
    kept_bits=NUMBER,  # a block has 2^kept_bits threads along the kept axes, and the rest along the summed
    fastest_is_kept=NUMBER,  # whether a pack has WIDTH slots, and not one
    slot_step=NUMBER,  # from one element of a pack to the next
    slots=NUMBER,  # in all
    partials=pointer("void"),  # [cut][sum][slot], or null
)


# ---- Convolutions

# gather.cuh, for conv_fma.cu, conv_mma.cu and depthwise.cu
CONVOLUTION = Struct(
    "Convolution",
    source=IMAGE,  # what is gathered: x, or for dx it is dy
    image=IMAGE,  # the result, or in the filter pass dy
    filter=pointer("void"),  # the packed w, of Elements; or in the filter pass the cuts' parts of dw, of Reals
    axis=Array(
        Struct(
            positions=DIVISOR,  # of the image, in one phase
            phases=DIVISOR,  # 1 going forward
            taps=Array(DIVISOR, 2),  # a phase has the first count, the second, or none
            reach=PHASES,  # going forward, those of stride 1 without padding
            origin=NUMBER,  # going forward, minus the padding before
            pixel_shift=NUMBER,  # cells of the source, from one position of a phase to the next
            tap_shift=NUMBER,  # the same, from one tap to the next
            source_length=NUMBER,
            image_length=NUMBER,
            filter_step=NUMBER,  # from one tap to the next
        ),
        3,
    ),
    ins=DIVISOR,  # channels read, per group
    outs=DIVISOR,  # channels written, per group
    channels=NUMBER,  # written by all groups
    pixels=NUMBER,  # of all images, in one phase
    terms=NUMBER,  # of all phases
    pitch=NUMBER,  # the length of a row of the packed w: the channels, and any zeros after them
    column_tiles=DIVISOR,  # per group
    groups=DIVISOR,  # 1 where tiles span groups
    row_tiles=DIVISOR,  # per phase
    pieces=NUMBER,  # all tiles, times the cuts of a filter pass
    cut_length=NUMBER,  # in pixels
    cut_step=NUMBER,  # in `filter`, from one cut's part to the next
    source_is_planar=NUMBER,  # whether pixels lie closer in memory than channels
    image_is_planar=NUMBER,
    source_in_packs=NUMBER,  # whether neighbouring channels can move together
    image_in_packs=NUMBER,
    epilogue=EPILOGUE,  # of an image pass
    skips_cells=NUMBER,  # whether the image is a dx whose windows may leave out some of it
    moments=pointer("Moments"),  # [channel][row tile], or null
)

# stencil_rows.cuh, for stencil.cu. A cell is STRIDE x STRIDE positions of the padded x.
STENCIL = Struct(
    "Stencil",
    x=IMAGE,  # null unless dw is wanted
    w=IMAGE,  # [channel, 1, taps...]; null unless dx is wanted
    dy=IMAGE,
    dx=IMAGE,  # or null
    epilogue=EPILOGUE,  # of dx
    axis=Array(Struct(input=NUMBER, output=NUMBER, before=NUMBER), 3),  # the lengths of x and dy, and the padding
    first_row=NUMBER,  # the first row of cells that holds some of x
    end_row=NUMBER,  # the first beyond x
    first_column=NUMBER,  # in cells
    strip_rows=NUMBER,  # rows of cells that a thread goes down in one turn
    sweep=SWEEP.of(5),  # a slot is a channel, and a sum a tap; then the coordinates image, depth, row and column
)

# border.cu
BORDERING = Struct(
    "Bordering",
    target=pointer("Element"),
    source=pointer("const Element"),
    axis=Array(
        Struct(
            period=DIVISOR,  # cells after which a mirrored or wrapped axis repeats
            size=NUMBER,  # the image's length
            before=NUMBER,  # cells of padding before it
            padded=NUMBER,  # the length with all padding
            source_step=NUMBER,
        ),
        3,
    ),
    mode=NUMBER,  # a CONVGRAD_PAD_* value
    elements=WALK.of(6),  # the offset in the target; that of the source's image and channel; and four coordinates
)
FOLDING = Struct("Folding", border=BORDERING, epilogue=EPILOGUE)

# bias.cu
BIAS_GRAD = Struct("BiasGrad", dy=pointer("const Element"), sweep=SWEEP.of(2))  # a slot is a channel


# ---- Norms, activations and sums

# measure.cu
MEASUREMENT = Struct("Measurement", x=pointer("const Element"), sweep=SWEEP.of(2))

# statistics.cu. Each Vector has an entry for each group of slots.
STATISTICS = Struct(
    "Statistics",
    branch=Array(
        Struct(
            moments=pointer("const Moments"),  # or null, to use the running statistics
            group_step=NUMBER,  # in `moments`
            parts=WALK.of(1),  # the moments of one group
            running_mean=VECTOR,  # its data may be null
            running_var=VECTOR,
            mean=VECTOR,  # this and the next two are the results
            mean_excess=VECTOR,  # what rounding took off the mean
            invstd=VECTOR,  # 1 / sqrt(variance + eps)
        ),
        2,
    ),
    groups=DIVISOR,  # of one branch
    pieces=NUMBER,  # groups of all branches
    threads=NUMBER,  # that have parts to add, rounded up to a power of 2
    momentum=DOUBLE,  # the old running statistics' share of the new
    eps=DOUBLE,
)

# unit.cu
BRANCH = Struct(
    "Branch",
    conv=pointer("const Element"),  # what is normalised
    scale=VECTOR,  # for each channel; its data may be null
    bias=VECTOR,  # likewise
    mean=VECTOR,  # for each group
    mean_excess=VECTOR,  # as in STATISTICS; its data may be null
    invstd=VECTOR,
)
UNIT = Struct(
    "Unit",
    branch=Array(BRANCH, "BRANCHES"),
    y=pointer("Element"),  # going backward, dy
    z=pointer("Element"),  # the added input, or null
    out=pointer("Element"),  # going backward, dz or dconv; or null
    mask=pointer("unsigned char"),  # a bit for each element, or null
    flags=pointer("bool"),  # written in place of the mask, where packs do not fill whole bytes; or null
    sums=Array(pointer("const Real"), 2),  # those in dconv, for each group; or null
    group_size=DIVISOR,  # in slots
    channels=DIVISOR,
    activation=NUMBER,  # an ACT_* value
    accumulate=NUMBER,  # whether to add to `out`
    slope=DOUBLE,  # of a leaky ReLU
    count=DOUBLE,  # elements in a group
    sweep=SWEEP.of(6),  # the slot, conv, y, z, out, and the mask's bit
)

# mask.cu
MASK = Struct(
    "Mask",
    mask=pointer("unsigned char"),  # [row][byte], dense
    flags=pointer("bool"),  # [row][bit]
    row_bytes=DIVISOR,
    row_bits=DIVISOR,
    row_step=NUMBER,  # in the flags
    count=NUMBER,  # bytes that are written
)

# prelu.cu
PRELU = Struct(
    "Prelu",
    alpha=VECTOR,  # for each slot
    x=pointer("const Element"),
    dy=pointer("const Element"),  # null going forward
    result=pointer("Element"),  # y, or dx if that is wanted
    accumulate=NUMBER,  # whether to add to the result
    sweep=SWEEP.of(4),  # the slot, x, dy and the result
)

# totals.cu
TOTALS = Struct(
    "Totals",
    partials=pointer("const Real"),
    weights=VECTOR,  # with null data, they are all 1
    result=VECTOR,
    entry_bits=NUMBER,  # a block takes 2^entry_bits entries
    accumulate=NUMBER,  # whether to add to the result
    terms=WALK.of(2),  # the summed axes, in the partials and the weights
    entries=WALK.of(3),  # the others, in those and the result
)


# ---- Moving data

# vol2col.cu. A row is one line of outputs along the width.
VOL2COL = Struct(
    "Vol2col",
    vol=IMAGE,
    col=IMAGE,  # its spatial steps are those of its outputs
    tap_step=Array(NUMBER, 3),  # in col
    axis=Array(  # as geometry.WindowAxis
        Struct(input=DIVISOR, output=DIVISOR, kernel=DIVISOR, stride=NUMBER, dilation=NUMBER, before=NUMBER), 3
    ),
    channels=DIVISOR,
    rows=NUMBER,  # in all
    block_rows=NUMBER,  # that a block stages at once
    pieces=NUMBER,  # the blocks of rows, times the taps of the depth and the height
)

# col2vol.cu. A row is one line of vol along the width.
COL2VOL = Struct(
    "Col2vol",
    vol=IMAGE,
    col=IMAGE,  # its spatial steps are those of its outputs
    axis=Array(
        Struct(
            reach=PHASES,
            input=DIVISOR,  # the length of vol
            phases=DIVISOR,
            positions=DIVISOR,  # of each phase
            shift=DIVISOR,  # outputs, from one tap of a phase to the next
            output=NUMBER,  # the length of col
            tap_step=NUMBER,  # in col
        ),
        3,
    ),
    channels=DIVISOR,
    row_groups=DIVISOR,  # of a block, which has ROWS_AT_ONCE rows in each
    block_phases=DIVISOR,  # phases of the width that a block takes
    block_positions=DIVISOR,  # positions of each that it takes
    block_columns=DIVISOR,  # the product of those two
    column_blocks=DIVISOR,  # blocks that cover the width
    rows=NUMBER,  # in all, with each plane's rounded up to whole phases
    pieces=NUMBER,
    accumulate=NUMBER,  # whether to add to vol
)

# slices.cu
SLICE_AXIS = Struct(
    "SliceAxis",
    length=DIVISOR,  # of dx; axis 0 has it in packs
    stride=DIVISOR,  # positions of dx, from one entry of dy to the next
    start=NUMBER,  # the position of the first
    selected=NUMBER,  # the length of dy
    dx_step=NUMBER,
    dy_step=NUMBER,
)
SLICE = Struct(
    "Slice",
    dx=pointer("Element"),
    dy=pointer("const Element"),
    packs=NUMBER,  # in all of dx
    rank=NUMBER,  # the axes in use
    dy_in_packs=NUMBER,  # whether each pack of dx is an aligned one of dy, or none of it
    axis=Array(SLICE_AXIS, "MOST_AXES", may_be_short=True),  # the fastest of dx first
)

# transpose.cu. Steps come in pairs: the target's and the source's.
_TILED_AXIS = Struct(tiles=DIVISOR, length=NUMBER, step=Array(NUMBER, 2))
TRANSPOSITION = Struct(
    "Transposition",
    target=pointer("Element"),
    source=pointer("const Element"),
    tiles=NUMBER,  # in all
    read=_TILED_AXIS,  # the source's fastest axis
    written=_TILED_AXIS,  # the target's
    others=WALK.of(2),
)

NAMED_STRUCTS = [value for value in list(globals().values()) if isinstance(value, Struct) and value.name]
