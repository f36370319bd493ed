"""What an expert does between its projections. Plain data."""

from dataclasses import dataclass
from typing import Literal

GELU_SLOPE, GELU_CUBIC = 1.5957691216057308, 0.044715
"""The tanh form of GELU is x sigmoid(SLOPE (x + CUBIC x^3))."""


@dataclass(frozen=True)
class Activation:
    """Gated, it is f(min(gate, limit)) (clamp(up, -limit, limit) + offset). "silu" is f(x) = x sigmoid(alpha x)."""

    function: Literal["silu", "gelu", "relu2"]
    alpha: float = 1.0
    limit: float | None = None
    offset: float = 0.0
    interleaved: bool = False
    """Gate and up columns alternate. Otherwise all the gates come first."""

    @property
    def halves(self) -> int:
        """Columns of the pre-activation for each column of the result."""
        return 1 if self.function == "relu2" else 2

    @property
    def sigmoid(self) -> tuple[float, float]:
        """The slope and the cubic term of the gate's sigmoid."""
        return (GELU_SLOPE, GELU_CUBIC) if self.function == "gelu" else (float(self.alpha), 0.0)


ACTIVATIONS = {
    "swiglu": Activation("silu"),
    "geglu": Activation("gelu"),
    "swiglu_clamped": Activation("silu", alpha=1.702, limit=7.0, offset=1.0),
    "relu2": Activation("relu2"),
}
