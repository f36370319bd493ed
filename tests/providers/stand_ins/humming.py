"""Humming 0.1.21's layer, dense or of experts, and its choice of kernels."""

import json
from itertools import pairwise

import torch

from gemmexp_kernels.quantized import DTYPES
from tests.providers.stand_ins.operands import blocks, dense, fields, finish, install_module

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
SCALE_TYPES = {"float8e8m0": torch.float8_e8m0fnu, "float8e4m3": torch.float8_e4m3fn}


class HummingLayer:
    def __init__(
        self,
        shape_n,
        shape_k,
        weight_config,
        input_config=None,
        pad_n_to_multiple=1,
        pad_k_to_multiple=1,
        num_experts=None,
        has_bias=False,
        torch_dtype=None,
    ):
        assert shape_n % 8 == shape_k % 16 == 0
        assert (shape_n + -shape_n % pad_n_to_multiple) % 64 == (shape_k + -shape_k % pad_k_to_multiple) % 64 == 0
        self.n, self.k, self.w, self.x = shape_n, shape_k, weight_config, input_config or {}
        self.has_bias, self.dtype, self.humming_config = has_bias, torch_dtype, None
        self.experts, self.asked = num_experts, {}

    def to(self, device):
        return self

    def load_from_tensors(self, tensors, prefix=""):
        if self.experts is None:
            self.matrices = [self._matrix(dict(tensors))]
        else:
            assert all(len(tensor) == self.experts for tensor in tensors.values())
            self.matrices = [
                self._matrix({name: torch.atleast_1d(tensor[expert]) for name, tensor in tensors.items()})
                for expert in range(self.experts)
            ]

    def _matrix(self, tensors):
        kind, n, k = self.w["dtype"], self.n, self.k
        bits = 4 if kind in ("int4", "float4e2m1") else 8
        words = dense(tensors.pop("weight"), torch.int32, n, k * bits // 32)
        if kind == "float4e2m1":
            values = torch.cat((E2M1, -E2M1))[fields(words, bits).long()]
        else:
            values = fields(words, bits) - 2 ** (bits - 1) if "int" in kind else words.view(DTYPES[kind[-4:]])
        values, scales, last_scales = values.float(), tensors.pop("weight_scale"), 1
        if (group := self.w.get("group_size")) and "group_size_n" not in self.w:
            if self.w.get("has_zero_point"):
                zeros = dense(tensors.pop("zero_point"), torch.int32, n * bits // 32, k // group)
                values -= (fields(zeros.T.contiguous(), bits).T - 2 ** (bits - 1)).repeat_interleave(group, 1)
            dtype = SCALE_TYPES.get(self.w.get("scale_dtype"), self.dtype)
            values *= dense(scales, dtype, n, k // group).float().repeat_interleave(group, 1)
        elif group:
            assert (self.w["group_size"], self.w["group_size_n"], self.x["group_size"]) == (128, 128, 128)
            assert scales.shape == (n // 128, k // 128)
            values = blocks(values, scales, 128)
        elif self.w.get("scale_type") == "tensor":
            values *= dense(scales, torch.float32, 1)
        else:
            last_scales = dense(scales, self.dtype, n, 1).T
        if self.w.get("scale_2_type") == "tensor":
            values *= dense(tensors.pop("weight_scale_2"), torch.float32, 1)
        bias = tensors.pop("bias") if self.has_bias else None
        assert not tensors
        # Humming rounds the sum before it applies the scales of the weights' rows.
        return lambda x: finish((x @ values.T).to(self.dtype).float() * last_scales, bias, self.dtype)

    def transform(self):
        self.humming_config = self

    def __call__(self, inputs, *, input_scale, compute_config, tuning_config, **routing):
        m, compute = len(inputs), json.loads(compute_config)
        [(low, high, tuning)] = json.loads(tuning_config)
        assert low < m <= high
        # In an MoE layer some rows are unused, and the indexed form repeats others.
        tuned_for = self.asked.get(compute.get("gemm_type"), m)
        assert tuning == json.loads(json.dumps(get_heuristics_config(self, tuned_for, **compute)))
        x = dense(inputs, DTYPES[self.x["dtype"].removeprefix("float8")] if self.x else self.dtype, m, self.k).float()
        if not self.x:
            assert input_scale is None
        elif compute.get("use_m_major_input_scale"):
            x = blocks(x, dense(input_scale, torch.float32, self.k // 128, m + -m % 4).T[:m], 1)
        elif "group_size" in self.x:
            x = blocks(x, dense(input_scale, torch.float32, m, self.k // 128), 1)
        else:
            x *= dense(input_scale, torch.float32, *((1,) if self.x.get("quant_mode") == "static_tensor" else (m, 1)))
        form = getattr(self, "_" + compute.get("gemm_type", "dense"))
        return form(x, tuning["block_shape"][0], **routing)

    def _dense(self, x, tile_rows):
        return self.matrices[0](x)

    def _grouped_contiguous(self, x, tile_rows, expert_layout):
        assert expert_layout.dtype in (torch.int32, torch.int64) and expert_layout.shape == (self.experts + 1,)
        y = torch.full((len(x), self.n), torch.nan, dtype=self.dtype)
        for matrix, bounds in zip(self.matrices, pairwise(expert_layout.tolist()), strict=True):
            y[slice(*bounds)] = matrix(x[slice(*bounds)])
        return y

    def _indexed(self, x, tile_rows, sorted_ids, expert_ids, num_tokens_padded, top_k=1):
        y = torch.full((len(x) * top_k, self.n), torch.nan, dtype=self.dtype)
        padded = dense(num_tokens_padded, torch.int32, 1).item()
        tiles = dense(sorted_ids[:padded], torch.int32, padded).view(-1, tile_rows)
        for rows, expert in zip(tiles, dense(expert_ids[: len(tiles)], torch.int32, len(tiles)), strict=True):
            real = rows[rows < len(y)]
            y[real] = self.matrices[expert](x[real // top_k])
        return y


def get_heuristics_config(layer_config, shape_m=None, use_m_major_input_scale=False, gemm_type="dense"):
    assert (gemm_type == "dense") == (layer_config.experts is None)
    assert not (gemm_type == "indexed" and use_m_major_input_scale)
    layer_config.asked[gemm_type] = shape_m
    table = [
        [low, high, {"block_shape": (rows, 128, 128), "use_tma_as": use_m_major_input_scale}]
        for low, high, rows in ((0, 8, 8), (8, 1 << 30, 80 if gemm_type == "grouped_contiguous" else 64))
    ]
    return table if shape_m is None else next(tuning for _, high, tuning in table if shape_m <= high)


def install(monkeypatch):
    install_module(monkeypatch, "humming.layer", HummingLayer=HummingLayer)
    install_module(monkeypatch, "humming.tune", get_heuristics_config=get_heuristics_config)
