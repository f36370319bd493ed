"""A model's weight matrices, one for each module, before they are fused into layers."""

from typing import Literal

from pydantic import BaseModel, ConfigDict


class Weight(BaseModel):
    """`stack` matrices [n, k] at the path `name`, held by `module`. `routed` ones are experts.

    `owner` is the class of the module that uses the weight, and the heads are that module's, where it has any. In a
    state-space layer, `kv_heads` are the groups that share a state, and `kv_size` their rows of the input projection.
    `plan` is the axis that the model's own tensor-parallel plan divides. A `bare` weight is no linear module's.
    """

    model_config = ConfigDict(frozen=True)

    name: str
    module: str
    n: int
    k: int
    stack: int = 1
    routed: bool = False
    bare: bool = False
    is_lm_head: bool = False
    plan: Literal["n", "k"] | None = None
    owner: str = ""
    heads: int | None = None
    head_dim: int | None = None
    kv_heads: int | None = None
    kv_size: int | None = None


class Structure(BaseModel):
    """Each token goes to `top_k` experts. `warnings` say where the weights may not be the model's."""

    weights: list[Weight]
    top_k: int | None = None
    warnings: list[str] = []
