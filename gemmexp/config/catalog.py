"""A model as a catalog of weight shapes."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from gemmexp.config.values import Name, Size, fold_keys, one_of


class _Entry(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _any_case(cls, value: Any) -> Any:
        return fold_keys(value)


class Layer(_Entry):
    """A weight [n, k] that the model has `count` times. Tensor parallelism divides the axis `split`."""

    n: Size
    k: Size
    count: Size = 1
    split: Annotated[Literal["n", "k"], one_of("n", "k")] | None = None


class Catalog(_Entry):
    """With `experts`, each layer is that many routed experts, shared out by expert parallelism."""

    name: Name
    experts: Size | None = None
    layers: dict[Name, Layer] = Field(min_length=1)


class Shape(_Entry):
    """A weight given in place of a catalog's layers, written NAME:N:K or N:K."""

    name: Name
    n: Size
    k: Size

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        if isinstance(value, dict):
            return value
        parts = [part.strip() for part in str(value).rsplit(":", 2)]
        if len(parts) == 2 and parts[0].isdigit():
            parts.insert(0, "x".join(parts))
        if len(parts) != 3:
            raise ValueError(f"{value!r} should be NAME:N:K, as in up:2048:7168")
        return dict(zip(("name", "n", "k"), parts, strict=True))
