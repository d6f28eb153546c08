"""What a convolution does with its sums as it stores them, for epilogue.cuh."""

from typing import Any, NamedTuple

from convgrad._activations import ACTIVATIONS
from convgrad._gpu.runtime.views import View

NO_ACTIVATION = ACTIVATIONS[None].code
SMOOTH_ACTIVATIONS = {activation.code for activation in ACTIVATIONS.values() if activation.needs_input}


class Epilogue(NamedTuple):
    """result = activation(sum + bias). Or, without an activation, it may accumulate: result += sum + bias."""

    bias: View | None = None
    activation: int = NO_ACTIVATION
    slope: float = 0.0  # of a leaky ReLU
    accumulate: bool = False

    @property
    def fields(self) -> dict[str, Any]:
        return dict(bias=self.bias, accumulate=self.accumulate, slope=self.slope)

    @property
    def variant(self) -> dict[str, int]:
        return dict(ACTIVATION=self.activation, SMOOTH=int(self.activation in SMOOTH_ACTIVATIONS))
