"""The kernel that Humming's own table selects, named in each call. Left to itself, it first compiles them all."""

import importlib
import json
from typing import Any


def options(layer: Any, m: int, compute: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call on m rows."""
    chosen = tuning(layer, m, compute)
    return {"compute_config": json.dumps(compute), "tuning_config": json.dumps([[0, 1 << 30, chosen]])}


def tuning(layer: Any, m: int, compute: dict[str, Any]) -> dict[str, Any]:
    heuristics = importlib.import_module("humming.tune").get_heuristics_config
    if "gemm_type" in compute:
        # The whole table for experts takes seconds to make.
        return heuristics(layer.humming_config, shape_m=m, **compute)
    return next(chosen for _, most_rows, chosen in heuristics(layer.humming_config, **compute) if m <= most_rows)
