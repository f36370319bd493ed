"""Each layer's format error on its own weights and activations, at full size.

This loads the model, so it runs as a process of its own, with an `Order` on stdin. The results go to the cache.
"""

import itertools
import math
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import torch
import transformers
from rich.console import Console
from rich.progress import Progress
from safetensors import safe_open

from gemmexp.measure.machine import open_device
from gemmexp.measure.token_errors import quantiles
from gemmexp.models.capture import Call, Capture
from gemmexp.models.recorder import record, save
from gemmexp.models.streamed_model import StreamedModel, block_of
from gemmexp.ops.workload import decoded, with_margin
from gemmexp.planning.real_data import LayerOrder, Order
from gemmexp.spec.errors import InputError
from gemmexp.spec.messages import DeviceError
from gemmexp.spec.recipe import RecipeConfig

_CHUNK_ELEMENTS = 1 << 24

Gemms = Sequence[tuple[torch.Tensor, torch.Tensor]]
"""The x and w of one module's GEMMs: one for each expert that got rows."""


def fulfil(order: Order) -> None:
    capture, device = order.capture, open_device(order.device)
    streamed = StreamedModel(capture.checkpoint, device)
    by_block = itertools.groupby(sorted(order.layers, key=_block), _block)
    with Progress(console=(console := Console(stderr=True)), transient=True, disable=not console.is_interactive) as bar:
        if not (found := capture.record()):
            task = bar.add_task("running the model", total=len(streamed.blocks) - 1)
            capture.keep_record(found := record(capture, streamed, order.top_k, lambda: bar.advance(task)))
        task = bar.add_task("its layers' errors", total=len(order.layers))
        for block, layers in by_block:
            with streamed.loaded(block) as parameters:
                for layer in layers:
                    calls = [found.calls[name] for name in layer.weights if name in found.calls]
                    _do(capture, layer, [list(_gemms(capture, each, parameters)) for each in calls])
                    bar.advance(task)
                parameters.clear()


def layer_errors(parts: Sequence[Gemms], recipe: RecipeConfig, as_stored: bool = False) -> dict[str, float]:
    """Each of the fused `parts` is quantized by itself. Weights that are `as_stored` are not rounded again."""
    if not parts or recipe.w.why_not(parts[0][0][1].shape[1]):
        return {}
    rows = [torch.cat([_squares(x, w, recipe, as_stored) for x, w in gemms]) for gemms in parts]
    side_by_side = len({len(each) for each in rows}) == 1
    error, size, _ = (torch.stack(rows).sum(0) if side_by_side else torch.cat(rows)).T
    whole = math.sqrt(error.sum() / size.sum()) if size.any() else 0.0
    tokens = quantiles((error / size).sqrt()[size != 0].nan_to_num(torch.inf, torch.inf))
    return {"format_rel_l2": whole, "format_max_abs": float(torch.cat(rows)[:, 2].max()), **tokens}


def _squares(x: torch.Tensor, w: torch.Tensor, recipe: RecipeConfig, as_stored: bool) -> torch.Tensor:
    """[rows, 3]: the squared norms of each row's error and of the row, and its largest error."""
    if recipe.w.bits == 16:  # The error is counted from 16-bit operands.
        return torch.tensor([0.0, 1.0, 0.0], dtype=torch.float64).expand(len(x), 3)
    x_seen = with_margin(decoded, recipe.margin)(x, recipe.x)
    w_seen, w = (w, w) if as_stored else (decoded(w.bfloat16(), recipe.w), w.bfloat16().float())
    height, found = max(1, _CHUNK_ELEMENTS // len(w)), []
    for rows, seen in zip(x.split(height), x_seen.split(height), strict=True):
        ideal = rows.float() @ w.T
        error = seen @ w_seen.T - ideal
        found.append(torch.stack([error.norm(dim=1) ** 2, ideal.norm(dim=1) ** 2, error.abs().amax(1)], 1))
    return torch.cat(found).cpu().double()


def _do(capture: Capture, layer: LayerOrder, parts: Sequence[Gemms]) -> None:
    if layer.sample and parts:
        experts = [torch.cat([w for _, w in same]).bfloat16() for same in zip(*parts, strict=False)]
        x = torch.cat([x for x, _ in parts[0]])
        save({"x": x.cpu(), "w": torch.stack(experts).squeeze(0).cpu()}, capture.sample(layer.name))
    for recipe in layer.recipes:
        capture.keep_errors(layer.name, recipe, layer_errors(parts, recipe, layer.is_stored_in(recipe.w)))


def _gemms(
    capture: Capture, calls: Sequence[Call], parameters: Mapping[str, torch.Tensor]
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    by_file = defaultdict(list)
    for call in calls:
        by_file[call.file].append(call)
    for name, some in by_file.items():
        with safe_open(capture.folder / name, framework="pt") as file:
            for call in some:
                w = parameters[call.parameter].detach().as_strided(call.size, call.stride, call.offset)
                yield file.get_tensor(call.x).to(w.device), w


def _block(layer: LayerOrder) -> str:
    return block_of(layer.weights[0])


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        fulfil(Order.model_validate_json(sys.stdin.buffer.read()))
    except (InputError, DeviceError, OSError) as error:
        print(error)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
