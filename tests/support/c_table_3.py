"""What version 3 of the C interface added. Like c_table.py, it must never follow a change in the header."""

import ctypes as c

from support import c_table

STRUCTS = {
    older.__name__: type(older.__name__, (c.Structure,), {"_fields_": [*older._fields_, ("padding_mode", c.c_int64)]})
    for older in (c_table.ConvOptions, c_table.ColumnsOptions)
}
