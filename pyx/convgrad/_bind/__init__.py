"""One binding per family of operations: Python arguments to structs, one check, then either device.

The facade has already read the arguments. Arrays are in native byte order with strides of whole elements, results are
writable, and options are tuples in the order of their C structs. Importing a binding fills its part of the C table.
"""

from convgrad._bind import columns, conv, correlate, normalize, prelu, slices, unit
from convgrad._bind.common import capsule

__all__ = ["capsule", "columns", "conv", "correlate", "normalize", "prelu", "slices", "unit"]
