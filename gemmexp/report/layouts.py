"""What people are shown of each section: its title, its explanation and its columns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from gemmexp.report.notes import shortened
from gemmexp.report.text import amount, error, ratio
from gemmexp.results.schema import Row


@dataclass(frozen=True)
class Column:
    heading: str
    write: Callable[[Row], str]
    numeric: bool = False


@dataclass(frozen=True)
class Layout:
    """Lines that agree in their setting and in `captioned` form one table. A column with nothing in it is left out."""

    title: str
    explanation: str
    captioned: Sequence[str]
    columns: Sequence[Column]


def _text(name: str) -> Column:
    return Column(name, lambda row: "" if row[name] is None else str(row[name]))


def _number(name: str, heading: str = "", write: Callable[..., str] = str) -> Column:
    return Column(heading or name, lambda row: "" if row[name] is None else write(row[name]), numeric=True)


def _remarks(row: Row) -> str:
    remarks = {
        f"missing {row.get('missing')}": row.get("missing"),
        f"tie with {row.get('tied_with')}": row.get("tied_with"),
        "winner": row.get("verdict") == "winner",
        str(row.get("status") or "not measured"): row.get("status", "ok") != "ok",
        "unpaired": row.get("paired") is False,
        "emulated": row.get("emulated"),
    }
    return "; ".join(text for text, applies in remarks.items() if applies)


def _total(row: Row) -> str:
    return amount(row["time_us"]) if row["partial_us"] is None else f"over {amount(row['partial_us'])}"


def _faster_at(row: Row) -> str:
    if row["from_m"] is None:
        return "never"
    return f"from {row['from_m']}" + (f" to {row['to_m']}" if row["to_m"] < row["most_m"] else "")


def _worst_case(row: Row) -> str:
    worst = {size: row[f"worst_{size}"] for size in ("m", "n", "k", "groups")}
    sizes = " ".join(f"{size}={value}" for size, value in worst.items() if value is not None)
    return "" if row["worst_ratio"] is None else f"{row['worst_layer']} {sizes}, against {row['worst_rival']}"


def _share(part: str) -> Column:
    return Column(part, lambda row: f"{row[part]}/{row['cases']}", numeric=True)


_REMARKS, _OP = Column("remarks", _remarks), _text("op")
_TIME, _SPEEDUP = _number("median_us", "time (us)", amount), _number("speedup", write=ratio)
_FORMAT_ERROR = _number("format_rel_l2", "format err", error)
_EP = _number("ep", write=lambda ep: "" if ep == 1 else str(ep))
_SIZES = (_text("layer"), *map(_number, ("tokens", "m", "n", "k", "groups")), _text("routing"), _EP)
_DETAILS = ("microbatches", "bias", "grad_dtype", "seed")

LAYOUTS: Mapping[str, Layout] = {
    "models": Layout(
        "Linear layers of the whole model",
        "The time is each layer's count times its best provider's time, summed. Speedup is over the 16-bit baselines "
        "timed beside each recipe, so drift between jobs cancels. The format error is the worst layer's relative L2.",
        ("model", "variant", "tp", "ep", "groups", "routing", *_DETAILS),
        (
            *(_number("tokens"), _text("recipe"), Column("time (us)", _total, numeric=True), _SPEEDUP, _FORMAT_ERROR),
            _number("outliers_rel_l2", "on outliers", error),
            _number("real_rel_l2", "on real data", error),
            _REMARKS,
        ),
    ),
    "kept_16_bit": Layout(
        "Layers that stay 16-bit",
        "These are the same under every recipe, and are not in the sums. The time is for one call.",
        ("model", "variant", "tp", "bias", "seed"),
        (_text("layer"), _number("layer_count", "count"), *map(_number, "mnk"), _text("provider"), _TIME, _REMARKS),
    ),
    "crossovers": Layout(
        "From which M a recipe beats 16 bits",
        "With the activations' quantization counted, the best provider is clearly faster than the baseline at each "
        "measured M in the range, and at none above it.",
        ("model", "variant", "tp", *_DETAILS),
        (
            _text("recipe"),
            Column("layer", lambda row: "(whole model)" if row["layer"] is None else row["layer"]),
            *(*map(_number, ("n", "k", "groups")), _EP, _text("routing"), Column("faster at M", _faster_at)),
            *(Column("measured", lambda row: f"{row['least_m']} to {row['most_m']}"), _REMARKS),
        ),
    ),
    "providers": Layout(
        "Providers",
        "Geometric means over the cases that each provider measured: its speedup over the baseline, and its speed as "
        "a share of the fastest provider's. Means over different cases are not comparable.",
        ("experiment", "recipe", "routing"),
        (
            *(_OP, _text("variant"), _text("provider"), _share("measured"), _number("wins"), _number("ties"), _SPEEDUP),
            *(_number("of_best", "of best", lambda share: f"{share:.0%}"), _REMARKS),
        ),
    ),
    "versus": Layout(
        "{provider} against the fastest other provider",
        "The ratio is the rival's time over its own, so above 1 it is faster. The mean is geometric.",
        (),
        (
            *(_text("experiment"), _text("recipe"), _OP, _text("variant"), _text("routing"), _share("compared")),
            *(_number("ratio", "mean", ratio), _number("worst_ratio", "worst", ratio)),
            *(Column("worst case", _worst_case), _REMARKS),
        ),
    ),
    "versus_cases": Layout(
        "{provider} against the fastest other provider, by case",
        "The ratio is the rival's time over its own. Layers of equal shape appear once.",
        ("experiment", "model", "recipe", "variant", "tp", *_DETAILS),
        (
            *_SIZES,
            _TIME,
            _text("rival"),
            _number("rival_us", "rival (us)", amount),
            _number("ratio", write=ratio),
            _REMARKS,
        ),
    ),
    "best": Layout(
        "The best provider of each case",
        "A winner is clearly ahead of every rival, round by round. Unpaired rivals come from different runs, and tie "
        "unless they are more than 10% apart.",
        ("model", "recipe", "variant", "tp", *_DETAILS),
        (
            *(*_SIZES, _text("provider"), _TIME, _number("tflops", "TFLOP/s", amount)),
            *(_number("gb_per_s", "GB/s", amount), _SPEEDUP, _FORMAT_ERROR, _REMARKS),
        ),
    ),
    "notes": Layout(
        "Reasons and warnings",
        "Notes that differ only in their numbers are counted together.",
        (),
        (_text("providers"), _text("kind"), _number("rows"), Column("example", lambda row: shortened(row["example"]))),
    ),
    "rows": Layout(
        "Every row",
        "Times are medians, and speedup is over the baseline.",
        ("model", "recipe", "variant", "tp", *_DETAILS, "run_id"),
        (
            *_SIZES,
            _text("provider"),
            _TIME,
            _SPEEDUP,
            _number("kernel_rel_l2", "kernel err", error),
            _FORMAT_ERROR,
            _REMARKS,
        ),
    ),
}
