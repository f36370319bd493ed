"""Run a model on a text, block by block, and store the input of every GEMM that has one of its weights."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch.overrides import TorchFunctionMode

from gemmexp.models.capture import Call, Capture, Record
from gemmexp.models.meta_model import ONE_EXPERT
from gemmexp.models.streamed_model import OUTSIDE, StreamedModel
from gemmexp.spec.errors import InputError, cause_of
from gemmexp_kernels.drafts import replacing

_LONGEST_WINDOW = 2048
_GEMMS = {"linear": (0, 1), "matmul": (0, 1), "__matmul__": (0, 1), "mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2)}
"""Where each of torch's functions takes the input and the weight."""


def record(capture: Capture, streamed: StreamedModel, top_k: int | None, advance: Callable[[], None]) -> Record:
    """`advance` is called after each block."""
    model = streamed.model
    ids = _windows(capture, streamed)
    recorder, running = _Recorder(capture.folder, ids.numel(), top_k), contextlib.ExitStack()

    def leave(*_: Any) -> None:
        running.close()
        advance()

    with contextlib.ExitStack() as hooks, recorder.watching(streamed, OUTSIDE):
        for block in streamed.blocks.keys() - {OUTSIDE}:

            def enter(*_: Any, block: str = block) -> None:
                running.enter_context(recorder.watching(streamed, block))

            hooks.enter_context(model.get_submodule(block).register_forward_pre_hook(enter))
            hooks.enter_context(model.get_submodule(block).register_forward_hook(leave))
        with torch.no_grad(), recorder:
            model(input_ids=ids.to(model.get_input_embeddings().weight.device), use_cache=False)
    return Record(calls=recorder.calls, choices=recorder.choices)


def save(tensors: dict[str, torch.Tensor], path: Path) -> None:
    """Whole or not at all, since jobs share the cache."""
    with replacing(path) as draft:
        save_file(tensors, draft)


def _windows(capture: Capture, streamed: StreamedModel) -> torch.Tensor:
    """[windows, tokens]. They pass through the model together, so that each block is loaded once."""
    checkpoint = capture.checkpoint
    source = {"revision": checkpoint.folder.name} if checkpoint.hub_name else {}
    name = checkpoint.hub_name or checkpoint.folder
    try:
        # Given no config, transformers would read config.json again, and refuse a byte order mark.
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            name, config=streamed.config, trust_remote_code=False, **source
        )
    except (OSError, ValueError) as error:
        raise InputError(f"{name} has no tokenizer files that can be read: {cause_of(error)}") from None
    ids = torch.tensor(tokenizer(capture.text)["input_ids"][: capture.tokens])
    if len(tokenizer) <= len(tokenizer.all_special_ids) or not len(ids):
        raise InputError(f"{name} has no tokenizer files, so the text cannot be run")
    config = streamed.model.config.get_text_config(decoder=True)
    longest = min(getattr(config, "max_position_embeddings", None) or _LONGEST_WINDOW, _LONGEST_WINDOW)
    windows = -(-len(ids) // longest)
    return ids[: len(ids) - len(ids) % windows].view(windows, -1)


class _Recorder(TorchFunctionMode):
    """It watches torch's functions and not modules, because experts and routers multiply by bare parameters."""

    def __init__(self, folder: Path, tokens: int, top_k: int | None) -> None:
        super().__init__()
        self.calls: dict[str, list[Call]] = defaultdict(list)
        self.choices: dict[str, list[list[int]]] = {}
        self._folder, self._tokens, self._top_k, self._files = folder, tokens, top_k, 0
        self._parameters: dict[int, tuple[str, torch.Size]] = {}
        self._inputs: dict[str, torch.Tensor] = {}
        self._last: tuple[torch.Tensor, int, str] | None = None
        self._top_ks: list[torch.Tensor] = []
        self._loads: dict[str, dict[int, int]] = defaultdict(dict)

    @contextlib.contextmanager
    def watching(self, streamed: StreamedModel, block: str) -> Iterator[None]:
        outer = self._parameters
        with streamed.loaded(block) as parameters:
            # Of tied weights the last counts: lm_head, and not the embeddings.
            self._parameters = outer | {each.data_ptr(): (name, each.shape) for name, each in parameters.items()}
            parameters.clear()
            yield
        self._parameters = outer
        self._flush()

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _GEMMS and len(args) > _GEMMS[name][1]:
            x, w = (args[index] for index in _GEMMS[name])
            if name != "linear" and w.ndim > 1 and x.ndim > 1 and x.untyped_storage().data_ptr() in self._parameters:
                x, w = w.mT, x.mT
            if w.ndim in (2, 3) and (known := self._parameters.get(w.untyped_storage().data_ptr())):
                w = w if name == "linear" else w.mT
                for rows, matrix in [(x, w)] if w.ndim == 2 else zip(x.unbind(-3), w, strict=True):
                    self._keep(rows, matrix, *known)
        result = func(*args, **kwargs or {})
        if name == "topk" and result[1].numel() == self._tokens * (self._top_k or 0):
            self._top_ks.append(result[1].reshape(self._tokens, -1))
        return result

    def _keep(self, x: torch.Tensor, w: torch.Tensor, parameter: str, shape: torch.Size) -> None:
        own = ONE_EXPERT.search(parameter)
        weight = ONE_EXPERT.sub("", parameter).removesuffix(".weight")
        rows = x.reshape(-1, x.shape[-1])
        if own or len(shape) == 3:
            # Some models give every expert every token, as zeros where it was not chosen.
            rows = rows[rows.any(1)]
            expert = int(re.sub(r"\D", "", own[0])) if own else w.storage_offset() // shape[-2:].numel()
            self._loads[weight][expert] = len(rows)
        if not len(rows):
            return
        if not (self._last and self._last[0] is x and self._last[1] == x._version):
            self._last = x, x._version, str(len(self._inputs))
            self._inputs[self._last[2]] = rows.to("cpu", torch.bfloat16).contiguous()
        view: Any = {"size": w.shape, "stride": w.stride(), "offset": w.storage_offset()}
        self.calls[weight].append(Call(file=self._file, x=self._last[2], parameter=parameter, **view))

    @property
    def _file(self) -> str:
        return f"inputs-{self._files}.safetensors"

    def _flush(self) -> None:
        for weight, loads in self._loads.items():
            chosen = torch.tensor([expert for expert in sorted(loads) for _ in range(loads[expert])])
            seen = (ids for ids in self._top_ks if ids.flatten().sort().values.tolist() == chosen.tolist())
            # A router that does not use topk shows only its loads. Dealt out like this, a token's experts differ.
            dealt = [chosen[token :: self._tokens].tolist() for token in range(self._tokens)]
            self.choices[weight] = next((ids.tolist() for ids in seen), dealt)
        save(self._inputs, self._folder / self._file)
        self._inputs, self._last, self._top_ks, self._loads = {}, None, [], defaultdict(dict)
        self._files += 1
