"""The options and rules that the fused unit and `normalize` share."""

from typing import Any, NamedTuple, Self

import numpy as np

from convgrad._activations import ACTIVATIONS, Activation
from convgrad._algorithms import ALGORITHMS
from convgrad.ops._arrays import FLOAT32, FLOAT64, read_parameter, read_writable
from convgrad.ops._options import read_act, read_choice, read_float, read_layout
from convgrad.ops._types import Array, DType
from convgrad.ops.unit_parts import BatchNorm

MASK_TYPE = np.dtype(np.uint8)

# As in convgrad.h.
_MODES = {"train": 0, "frozen": 1, "infer": 2}


class NormOptions(NamedTuple):
    momentum: float
    eps: float
    mode: int
    layout: int
    algorithm: int
    slope: float
    act: str | None

    @classmethod
    def read(cls, momentum: Any, eps: Any, mode: Any, act: Any, slope: Any, layout: Any, algorithm: Any) -> Self:
        return cls(
            read_float("momentum", momentum),
            read_float("eps", eps),
            read_choice("mode", mode, _MODES),
            read_layout(layout),
            read_choice("algorithm", algorithm, ALGORITHMS),
            read_float("slope", slope),
            read_act(act),
        )

    @property
    def activation(self) -> Activation:
        return ACTIVATIONS[self.act]


def statistics_type(dtype: DType) -> DType:
    return FLOAT64 if dtype == FLOAT64 else FLOAT32


def read_running(name: str, bn: BatchNorm, mode: str) -> tuple[Array, Array]:
    read = read_writable if mode == "train" else read_parameter
    return read(f"{name}.mean", bn.mean), read(f"{name}.var", bn.var)
