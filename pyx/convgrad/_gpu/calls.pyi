from typing import Any

from convgrad._bind import col2vol as col2vol
from convgrad._bind import conv as conv
from convgrad._bind import conv_grad as conv_grad
from convgrad._bind import conv_transpose as conv_transpose
from convgrad._bind import prelu as prelu
from convgrad._bind import prelu_grad as prelu_grad
from convgrad._bind import resnet_unit as resnet_unit
from convgrad._bind import resnet_unit_grad as resnet_unit_grad
from convgrad._bind import slice_grad as slice_grad
from convgrad._bind import vol2col as vol2col

def unpack_mask(mask: Any, flags: Any) -> None: ...
