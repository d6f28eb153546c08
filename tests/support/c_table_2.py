"""What version 2 of the C interface added. Like c_table.py, it must never follow a change in the header."""

import ctypes as c

from support import c_table
from support.c_table import Tensor, TensorPointer, each, function

STRUCTS = {}


def struct(name, older=None, **fields):
    members = {"_fields_": [*(older._fields_ if older else ()), *fields.items()]}
    STRUCTS[name] = type(name, (c.Structure,), members)
    return STRUCTS[name]


Task = c.CFUNCTYPE(None, c.c_void_p)
Lend = c.CFUNCTYPE(c.c_int, c.c_void_p, Task, c.c_void_p)
Context = struct("convgrad_context", c_table.Context, lend=Lend, lend_argument=c.c_void_p)
Norm = struct(
    "convgrad_norm",
    size=c.c_size_t,
    groups=c.c_int64,
    **each(TensorPointer, "x scale bias running_mean running_var mean invstd dx dscale dbias"),
)
Branch = struct("convgrad_branch", c_table.Branch, added=TensorPointer)
UnitOptions = struct("convgrad_unit_options", c_table.UnitOptions, slope=c.c_double, activation=c.c_int32)
Api = struct(
    "convgrad_api",
    c_table.Api,
    normalize=function(Norm, *[Tensor] * 3, c_table.UnitOptions),
    normalize_grad=function(Norm, *[Tensor] * 4, c_table.UnitOptions),
)
API = Api.from_address(c.addressof(c_table.API))
