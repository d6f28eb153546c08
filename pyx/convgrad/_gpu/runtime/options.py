"""The compiler's options for every kernel, with the macros that Python defines. It loads without PyCUDA."""

from convgrad._activations import ACTIVATIONS
from convgrad._gpu.runtime.arguments import NAMED_STRUCTS

COMMON_OPTIONS = (
    "-std=c++17",
    *(f"-DACT_{(name or 'none').upper()}={activation.code}" for name, activation in ACTIVATIONS.items()),
    *(f"-DFIELDS_OF_{struct.name}={struct.declare_fields()}" for struct in NAMED_STRUCTS),
)
