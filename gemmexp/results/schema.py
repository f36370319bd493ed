"""The columns of a result row. Readers drop columns that a folder's first file lacks, so new facts go in `extra`."""

import json
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from gemmexp.spec.errors import InputError

SCHEMA_VERSION = 1

FAILURES = ("wrong", "error", "crashed", "timeout", "oom")
"""The statuses that make a run's exit status 1."""

Row = dict[str, Any]


def _columns(kind: pa.DataType, names: str) -> list[pa.Field]:
    return [pa.field(name, kind) for name in names.split()]


_TEXT, _INT, _FLOAT, _BOOL = pa.string(), pa.int64(), pa.float64(), pa.bool_()

SCHEMA = pa.schema(
    [
        # run
        *_columns(_INT, "schema_version"),
        *_columns(_TEXT, "run_id sweep_id"),
        *_columns(pa.timestamp("us", tz="UTC"), "timestamp"),
        *_columns(_TEXT, "experiment command"),
        # case
        *_columns(_TEXT, "case_id op variant model layer"),
        *_columns(_INT, "layer_count tokens m n k groups tp ep"),
        *_columns(_TEXT, "routing splits"),
        *_columns(_INT, "microbatches"),
        *_columns(_BOOL, "bias"),
        *_columns(_TEXT, "out_dtype grad_dtype data"),
        *_columns(_INT, "seed"),
        *_columns(_TEXT, "recipe recipe_options"),
        # who
        *_columns(_TEXT, "provider provider_version provider_options"),
        *_columns(_BOOL, "is_baseline emulated"),
        *_columns(pa.list_(pa.field("element", _TEXT)), "kernels"),
        # outcome
        *_columns(_TEXT, "status reason warnings extra"),
        # time
        *_columns(_TEXT, "timing timing_options timer"),
        *_columns(_FLOAT, "median_us mean_us std_us p20_us p80_us p90_us"),
        *_columns(pa.list_(pa.field("element", _FLOAT)), "samples_us"),
        *_columns(_FLOAT, "host_us prepare_s"),
        # rates
        *_columns(_INT, "flops bytes"),
        *_columns(_FLOAT, "tflops gb_per_s roofline_fraction speedup speedup_low speedup_high"),
        # accuracy
        *_columns(_FLOAT, "kernel_max_abs kernel_rel_l2 kernel_worst_tile format_max_abs format_rel_l2"),
        # machine
        *_columns(_TEXT, "host device device_uuid"),
        *_columns(_FLOAT, "power_limit_w"),
        *_columns(_TEXT, "compute_capability driver_version cuda_version torch_version triton_version gemmexp_version"),
        *_columns(_INT, "sm_mhz"),
        *_columns(_TEXT, "throttle"),
        *_columns(_FLOAT, "joules"),
    ]
)


def json_object(text: str | None, column: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text or "{}")
    except ValueError:
        parsed = None
    if not isinstance(parsed, dict):
        raise InputError(f"the results' column {column!r} should hold JSON objects, not {str(text)[:60]!r}")
    return parsed


def option_names(pairs: Iterable[tuple[str, str]], column: str) -> dict[tuple[str, str], str]:
    """For each name and its options' JSON: the name, with the options that tell it from its other pairs."""
    every: dict[str, dict[str, Row]] = {}
    for name, text in pairs:
        every.setdefault(name, {})[text] = json_object(text, column)
    names = {}
    for name, kinds in every.items():
        first, *others = kinds.values()
        shared = {key for key, value in first.items() if all(other.get(key) == value for other in others)}
        for text, options in kinds.items():
            swept = [f"{key}={value}" for key, value in options.items() if key not in shared]
            names[name, text] = " ".join([name or "", *swept])
    return names
