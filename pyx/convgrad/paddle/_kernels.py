"""The kernels that convgrad puts in Paddle's place, with their parameters in Paddle's order.

A name is one of `Name` in _call.pxd. One in parentheses is never read, and an input with a question mark is optional.
"""

from typing import NamedTuple

_ATTRIBUTES_BY_TYPE = {
    "bool": "is_test use_global_stats trainable_statistics fuse_add has_shortcut use_addto",
    "int": "groups stride stride_z padding dilation axis",
    "float": "momentum epsilon",
    "string": "padding_algorithm data_format mode act_type",
    "ints": "strides paddings dilations output_padding output_size",
    "IntArray": "output_size_array",
}
_ATTRIBUTE_TYPES = {name: kind for kind, names in _ATTRIBUTES_BY_TYPE.items() for name in names.split()}


class Parameter(NamedTuple):
    name: str
    type: str  # "input", "optional input", "output", or an attribute's
    is_used: bool


class Kernel(NamedTuple):
    name: str
    stock_function: str | None  # the C++ function template of Paddle's own kernel, if it has one for the CPU
    operation: str  # one of OPERATIONS in _dispatch.pyx
    # The names of the parameters, between spaces.
    inputs: str
    attributes: str
    outputs: str

    @property
    def parameters(self) -> list[Parameter]:
        typed = [(word, "optional input" if "?" in word else "input") for word in self.inputs.split()]
        typed += [(word, _ATTRIBUTE_TYPES[word.strip("()")]) for word in self.attributes.split()]
        typed += [(word, "output") for word in self.outputs.split()]
        return [Parameter(word.strip("(?)"), kind, is_used="(" not in word) for word, kind in typed]

    @property
    def runs_while_off(self) -> bool:
        """The gradient of what convgrad alone can compute may be asked for after `enable`'s block has ended."""
        return self.stock_function is None and self.name.endswith("_grad")


def _conv(name: str, stem: str, middle: str) -> list[Kernel]:
    attributes = f"strides paddings padding_algorithm {middle} data_format"
    return [
        Kernel(name, f"{stem}Kernel", "conv", "x w", attributes, "y"),
        Kernel(f"{name}_grad", f"{stem}GradKernel", "conv_grad", "x w dy", attributes, "dx dw"),
    ]


def _transposed(name: str, stem: str, output_size: str) -> list[Kernel]:
    """Its tensors are named as those of the convolution that it transposes, so y is its input."""
    attributes = f"strides paddings (output_padding) ({output_size}) padding_algorithm groups dilations data_format"
    return [
        Kernel(name, f"{stem}Kernel", "conv_transpose", "y w", attributes, "x"),
        Kernel(f"{name}_grad", f"{stem}GradKernel", "conv_transpose_grad", "y w dx", attributes, "dy dw"),
    ]


_UNIT_ATTRIBUTES = (
    "stride stride_z padding dilation groups momentum epsilon data_format fuse_add has_shortcut use_global_stats "
    "is_test use_addto act_type"
)

KERNELS = [
    *_conv("conv2d", "Conv", "dilations groups"),
    *_conv("depthwise_conv2d", "DepthwiseConv", "groups dilations"),
    *_conv("conv3d", "Conv3D", "groups dilations"),
    *_transposed("conv2d_transpose", "Conv2dTranspose", "output_size_array"),
    *_transposed("depthwise_conv2d_transpose", "DepthwiseConv2dTranspose", "output_size_array"),
    *_transposed("conv3d_transpose", "Conv3dTranspose", "output_size"),
    Kernel("add", "AddKernel", "bias", "x bias", "", "y"),
    Kernel("add_grad", "AddGradKernel", "bias_grad", "x bias dy", "axis", "dx dbias"),
    Kernel("prelu", "PReluKernel", "prelu", "x alpha", "data_format mode", "y"),
    Kernel("prelu_grad", "PReluGradKernel", "prelu_grad", "x alpha dy", "data_format mode", "dx dalpha"),
    Kernel(
        "batch_norm",
        "BatchNormKernel",
        "batch_norm",
        inputs="x running_mean running_var scale? bias?",
        attributes="is_test momentum epsilon data_format use_global_stats trainable_statistics",
        outputs="y new_mean new_var mean invstd reserve",
    ),
    Kernel(
        "batch_norm_grad",
        "BatchNormGradKernel",
        "batch_norm_grad",
        inputs="x scale? (bias?) running_mean? running_var? mean invstd (reserve?) dy",
        attributes="(momentum) epsilon data_format is_test use_global_stats (trainable_statistics)",
        outputs="dx dscale dbias",
    ),
    Kernel(
        "resnet_unit",
        None,
        "unit",
        inputs="x w scale bias running_mean running_var z? w_z? scale_z? bias_z? running_mean_z? running_var_z?",
        attributes=_UNIT_ATTRIBUTES,
        outputs="y mask conv mean invstd new_mean new_var conv_z mean_z invstd_z new_mean_z new_var_z",
    ),
    Kernel(
        "resnet_unit_grad",
        None,
        "unit_grad",
        inputs="x w conv scale bias mean invstd z? w_z? conv_z? scale_z? bias_z? mean_z? invstd_z? (y) mask dy",
        attributes=_UNIT_ATTRIBUTES,
        outputs="dx dw dscale dbias dz dw_z dscale_z dbias_z",
    ),
]
