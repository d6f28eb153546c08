"""The symbols of Paddle's own kernels, to which a declined call goes.

Paddle registers ``ConvKernel<float, CPUContext>`` through two functions that it also exports:

    phi::KernelImpl<void (*)(parameters), &ConvKernel<float, CPUContext>>::Compute(KernelContext*)
    phi::KernelImpl<void (*)(parameters), &ConvKernel<float, CPUContext>>::VariadicCompute(parameters)

Their symbols spell out every parameter's type. So to find them is also to know that a `Kernel` has Paddle's signature.
The spelling is that of the Itanium C++ ABI, section 5.1.
"""

from typing import NamedTuple

import numpy as np

from convgrad.paddle._kernels import Kernel


class _Spelling(NamedTuple):
    text: str
    # A compound type and each of its parts get the next numbers, by which the rest of the symbol refers back to them.
    numbered_parts: int


_SPELLINGS = {
    "input": _Spelling("RKNS_11DenseTensorE", 3),  # the first parameter of every kernel, so S4_ is a DenseTensor
    "optional input": _Spelling("RKN6paddle8optionalIS4_EE", 5),
    "output": _Spelling("PS4_", 1),
    "bool": _Spelling("b", 0),
    "int": _Spelling("i", 0),
    "float": _Spelling("f", 0),
    "string": _Spelling("RKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE", 8),
    "ints": _Spelling("RKSt6vectorIiSaIiEE", 5),
    "IntArray": _Spelling("RKN6paddle12experimental12IntArrayBaseIS4_EE", 6),
}
_LAST_NUMBER_BEFORE_PARAMETERS = 3  # S3_, which is const CPUContext&
_REALS = {"float32": "f", "float64": "d"}


def stock_symbols(kernel: Kernel, dtype: str) -> tuple[str, str]:
    """Those of `Compute` and of `VariadicCompute`."""
    types = [parameter.type for parameter in kernel.parameters]
    back_references: dict[str, str] = {}
    first_list, last_number = "", _LAST_NUMBER_BEFORE_PARAMETERS
    for kind in types:
        text, numbered_parts = _SPELLINGS[kind]
        first_list += back_references.get(kind, text)
        if kind not in back_references:
            last_number += numbered_parts
            back_references[kind] = f"S{np.base_repr(last_number, 36)}_" if numbered_parts else text
    later_list = "".join(back_references[kind] for kind in types)
    name = kernel.stock_function or ""
    function = f"NS_{len(name)}{name}I{_REALS[dtype]}S1_EEvRKT0_{later_list}"
    owner = f"_ZN3phi10KernelImplIPFvRKNS_10CPUContextE{first_list}EXadL_Z{function}EEE"
    return f"{owner}7ComputeEPNS_13KernelContextE", f"{owner}15VariadicComputeERKNS_13DeviceContextE{later_list}"
