"""A causal language model from a folder or the hub, and a text in its tokens. Its remote code is never run."""

import contextlib
import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from gemmexp.models.hf_config import quantization_config, read_config
from gemmexp.models.hub import is_hub_name
from gemmexp.spec.errors import InputError, cause_of

_MOST_CHARACTERS_IN_A_TOKEN = 100


class LanguageModel:
    """Its config and tokenizer. The weights are read only by `load`."""

    def __init__(self, name: str) -> None:
        if importlib.util.find_spec("transformers") is None:
            raise InputError("running a model needs transformers: pip install 'gemmexp[models]'")
        import transformers

        from gemmexp.models.meta_model import config_of

        transformers.logging.disable_progress_bar()
        path = Path(name).expanduser()
        if not (is_hub_name(name) or path.is_dir() or (path.name == "config.json" and path.is_file())):
            raise InputError(f"{name} is neither a model's folder nor its name on the hub")
        self.name = name if is_hub_name(name) else str(path if path.is_dir() else path.parent)
        with self._reading("config"):
            file = transformers.utils.cached_file(self.name, "config.json") or f"{self.name}/config.json"
            self.config = config_of(values := read_config(Path(file)))
        if self.config is None:
            raise InputError(f"transformers does not know the model_type of {name}, and its own code is never run")
        if stored := quantization_config(values):
            method = stored.get("quant_method", "a format")
            raise InputError(f"{name} is already quantized, with {method}; name the 16-bit model that it came from")
        with self._reading("tokenizer"):
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(
                self.name, config=self.config, trust_remote_code=False
            )
        if not self._tokenizer.encode("a", add_special_tokens=False):
            raise InputError(f"{name} has no tokenizer files")

    def windows(self, text: str, most_tokens: int, context: int) -> list[torch.Tensor]:
        """The text's first tokens, in consecutive windows [1, length]. Each has a BOS if the tokenizer adds one."""
        tokenizer, bos = self._tokenizer, self._tokenizer.bos_token_id
        start = [bos] if tokenizer.encode("a")[0] == bos else []
        text = text[: most_tokens * _MOST_CHARACTERS_IN_A_TOKEN]
        ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)[:most_tokens]
        longest = getattr(self.config.get_text_config(), "max_position_embeddings", None) or context
        step = min(context, longest) - len(start)
        windows = (start + ids[first : first + step] for first in range(0, len(ids), step))
        return [torch.tensor([window]) for window in windows if len(window) > 1]

    def load(self, device: torch.device) -> Any:
        """A new copy each time: in fp16 if it is stored so, and otherwise in bf16."""
        from transformers import AutoModelForCausalLM

        dtype = torch.float16 if self.config.dtype == torch.float16 else torch.bfloat16
        with self._reading("weights"):
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                self.name, config=self.config, dtype=dtype, trust_remote_code=False, output_loading_info=True
            )
        model, report = loaded
        if missing := sorted(report["missing_keys"]):
            raise InputError(f"{self.name} lacks {len(missing)} of a causal model's weights, such as {missing[0]}")
        return model.to(device)

    @contextlib.contextmanager
    def _reading(self, part: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            raise InputError(f"cannot read the {part} of {self.name}: {cause_of(error)}") from None
