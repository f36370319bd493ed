"""A timing policy: the settings of the one sampling loop."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator


class TimingPolicy(BaseModel):
    """Sampling goes in rounds of one sample per provider, until `precision` or a limit is reached."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    name: str
    cache: Literal["cold", "warm"] = "cold"
    min_samples: int = Field(default=10, ge=1)
    max_samples: int = Field(default=200, ge=1)
    precision: float = Field(default=0.005, ge=0, description="standard error of a provider's samples over their mean")
    max_time_s: float = Field(default=1.0, gt=0, description="for a case, once it has min_samples")

    @model_validator(mode="after")
    def _limits_agree(self) -> Self:
        if self.max_samples < self.min_samples:
            raise ValueError(f"max_samples ({self.max_samples}) is below min_samples ({self.min_samples})")
        return self
