"""A transformers model that holds one block's weights at a time, in fp32."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    convert_and_load_state_dict_in_model,
    rename_source_key,
)
from transformers.modeling_utils import LoadStateDictConfig

from gemmexp.models import meta_model
from gemmexp.models.checkpoint import Checkpoint
from gemmexp.models.hf_config import quantization_config, read_config
from gemmexp.models.stored_weights import StoredWeights
from gemmexp.spec.errors import InputError

OUTSIDE = ""
"""The block of the weights that belong to none, such as the embeddings."""
_OF_A_WEIGHT = re.compile(r"[._](scales?|scale_inv|scale_2|shape|zero_point|g_idx|qzeros)$")


def block_of(name: str) -> str:
    found = re.match(r".*?\.\d+(?=\.)", name)
    return found[0] if found else OUTSIDE


class StreamedModel:
    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        values = read_config(checkpoint.config)
        self._stored, self._device = StoredWeights(checkpoint.shards(), quantization_config(values)), device
        self.config = meta_model.config_of(values)
        kind, config = meta_model.runnable(self.config)
        # Buffers stay real, since the checkpoint lacks those that the model computes, such as rotary frequencies.
        with register_module_parameter_registration_hook(_on_meta), device:
            self.model = kind._from_config(config, dtype=torch.float32, experts_implementation="eager").eval()
        self._conversions: list[Any] = get_model_conversion_mapping(self.model)
        self._empty = dict(self.model.named_parameters(remove_duplicate=False))
        self._tied: dict[torch.Tensor, list[str]] = defaultdict(list)
        for name, parameter in self._empty.items():
            self._tied[parameter].append(name)
        self.blocks: dict[str, list[str]] = defaultdict(list)
        for name in self.model.state_dict():
            if not meta_model.OTHER_TOWERS.search(name):
                self.blocks[block_of(name)].append(name)
        self._keys = self._keys_by_target()

    @contextlib.contextmanager
    def loaded(self, block: str) -> Iterator[dict[str, torch.Tensor]]:
        """The block's parameters. Each has a storage of its own, so a view of it is known by its offset."""
        names = {alias: None for name in self.blocks[block] for alias in self._aliases(name)}
        tensors = {key: self._stored.read(key) for name in names for key in self._keys[name]}
        config = LoadStateDictConfig(device_map={"": self._device}, weight_mapping=self._conversions)
        found, *_ = convert_and_load_state_dict_in_model(self.model, tensors, config)
        del tensors
        for name, stored, wanted in found.mismatched_keys:
            raise InputError(f"the checkpoint has {name} as {list(stored)}, and its config.json says {list(wanted)}")
        parameters = {name: self._filled(name) for name in self.blocks[block] if name in self._empty}
        for name, parameter in parameters.items():
            self._put(name, parameter)
        yield dict(parameters)
        for name in names.keys() & self._empty.keys():
            self._put(name, self._empty[name])

    def _aliases(self, name: str) -> list[str]:
        return self._tied[self._empty[name]] if name in self._empty else [name]

    def _filled(self, name: str) -> torch.Tensor:
        candidates = map(self.model.get_parameter, (name, *self._aliases(name)))
        if (parameter := next((each for each in candidates if not each.is_meta), None)) is None:
            raise InputError(f"the checkpoint has no weight for {name}")
        if not parameter.is_contiguous() or parameter.untyped_storage().nbytes() != parameter.nbytes:
            parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
        return parameter

    def _put(self, name: str, parameter: torch.Tensor) -> None:
        path, _, leaf = name.rpartition(".")
        setattr(self.model.get_submodule(path), leaf, parameter)

    def _keys_by_target(self) -> dict[str, list[str]]:
        """The checkpoint's tensors that make up each of the model's."""
        renamings = [each for each in self._conversions if isinstance(each, WeightRenaming)]
        converters = [each for each in self._conversions if isinstance(each, WeightConverter)]
        targets, prefix = self.model.state_dict(), self.model.base_model_prefix
        keys = defaultdict(list)
        for key in self._stored.names():
            target, _ = rename_source_key(key, renamings, converters, prefix, targets)
            # A converter's pattern for a weight also matches that weight's scales.
            if not _OF_A_WEIGHT.search(key) or _OF_A_WEIGHT.search(target):
                keys[target if target in targets else key].append(key)
        return keys


def _on_meta(module: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> Any:
    """One that is there already stays itself, so that tied weights stay tied."""
    return parameter if parameter.is_meta else torch.nn.Parameter(parameter.to("meta"), requires_grad=False)
