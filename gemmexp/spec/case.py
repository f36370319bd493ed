"""A case: one piece of work that every provider is given, free of labels."""

from dataclasses import dataclass
from typing import Literal

from gemmexp.spec.recipe import RecipeConfig


@dataclass(frozen=True, kw_only=True)
class Case:
    """y[m, n] = x[m, k] w[n, k]^T, or one of its gradients. Expert g has its own w and `splits[g]` rows of x.

    In the block-sparse op, k is the hidden size and n an expert's width, in both of the layers.
    In the MoE op too, where m counts tokens, each with `top_k` choices, of which `splits` counts the local ones.
    An optional field that does not apply to the variant is None.
    """

    op: str
    variant: str
    m: int
    """0 for the quantize op, whose one matrix is [n, k]."""
    n: int
    k: int
    splits: tuple[int, ...] = ()
    """Empty unless the op has experts."""
    recipe: RecipeConfig
    microbatches: int | None = None
    bias: bool = False
    out_dtype: Literal["bf16", "fp16"] = "bf16"
    grad_dtype: Literal["fp32", "bf16"] | None = None
    data: str = "normal"
    seed: int = 0
    top_k: int | None = None
    activation: str | None = None

    @property
    def groups(self) -> int:
        return len(self.splits)
