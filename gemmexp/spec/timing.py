"""A timing policy: the settings of the one sampling loop."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator


class TimingPolicy(BaseModel):
    """After the warm-up, sampling goes in rounds of one sample per provider, until `precision` or a limit is reached.

    docs/measurement.md describes each field. Rows are compared only if all their fields agree; a new field's default
    must be what the loop did without it.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    name: str
    timer: Literal["cupti", "events", "wall_clock"] = "cupti"
    launch: Literal["graph", "eager"] = "graph"
    cache: Literal["cold", "dirty", "warm", "rotate"] = "cold"
    warmup_calls: int = Field(default=1, ge=0)
    warmup_s: float = Field(default=0.0, ge=0)
    calls_per_sample: int = Field(default=1, ge=1)
    min_sample_s: float = Field(default=0.0, ge=0)
    samples_per_turn: int = Field(default=1, ge=1)
    min_samples: int = Field(default=10, ge=1)
    max_samples: int = Field(default=200, ge=1)
    precision: float = Field(default=0.005, ge=0)
    max_time_s: float = Field(default=0.25, gt=0)

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if self.max_samples < self.min_samples:
            raise ValueError(f"max_samples ({self.max_samples}) is below min_samples ({self.min_samples})")
        if self.cache in ("cold", "dirty") and (self.calls_per_sample > 1 or self.min_sample_s):
            raise ValueError(f"a {self.cache} cache lasts one call, so a sample cannot have more; try cache=rotate")
        return self
