"""DeepGEMM's products of rows grouped by expert, with the signatures of sgl-deep-gemm 0.1.4."""

import sys
from types import SimpleNamespace

import torch

from tests.providers.stand_ins.operands import E4M3, blocks, dense


def activations(a):
    """Scales in any other layout would be converted by a kernel in each call."""
    if isinstance(a, torch.Tensor):
        return dense(a, torch.bfloat16, *a.shape).float()
    codes, scales = dense(a[0], E4M3, *a[0].shape), a[1]
    assert scales.mT.is_contiguous() and scales.shape[-2] % 4 == 0
    return blocks(codes.flatten(0, -2), scales.flatten(0, -2), 1).view(codes.shape)


def weights(b, group):
    if isinstance(b, torch.Tensor):
        return dense(b, torch.bfloat16, *b.shape)[group].float()
    return blocks(dense(b[0], E4M3, *b[0].shape)[group], dense(b[1], torch.float32, *b[1].shape)[group], 128)


def prefix_sums(x, b, d, ends):
    """Each group begins at the first multiple of the alignment after the one before, and is stored in whole tiles."""
    tile, first = sys.modules["deep_gemm"]._C.get_mk_alignment_for_contiguous_layout(), 0
    dense(d, torch.bfloat16, len(x), d.shape[1]).fill_(torch.nan)
    for group, end in enumerate(dense(ends, torch.int32, len(ends)).tolist()):
        assert first <= end <= len(x) and len(x) % tile == 0
        d[first:end] = x[first:end] @ weights(b, group).T
        first = end + -end % tile


def contiguous(a, b, d, grouped_layout, *, compiled_dims, use_psum_layout=False, expected_m_for_psum_layout=None):
    x = activations(a)
    if use_psum_layout:
        assert type(expected_m_for_psum_layout) is int and expected_m_for_psum_layout > 0
        return prefix_sums(x, b, d, grouped_layout)
    assert compiled_dims == "nk" and len(x) % 128 == 0
    dense(d, torch.bfloat16, len(x), d.shape[1])
    for first in range(0, len(x), 128):
        group = dense(grouped_layout, torch.int32, len(x))[first]
        d[first : first + 128] = x[first : first + 128] @ weights(b, group).T if group >= 0 else 0


def masked(a, b, d, masked_m, expected_m, *, compiled_dims):
    """Stores whole tiles, of the greatest height that DeepGEMM may choose, and the first group's last."""
    x = activations(a)
    groups, capacity, _ = x.shape
    assert compiled_dims == "nk" and type(expected_m) is int and 0 < expected_m <= 64
    x, y = x.flatten(0, 1), dense(d, torch.bfloat16, groups, capacity, d.shape[2]).fill_(torch.nan).flatten(0, 1)
    for group, count in reversed(list(enumerate(dense(masked_m, torch.int32, groups).tolist()))):
        rows = slice(group * capacity, group * capacity + count + -count % 128)
        y[rows] = x[rows] @ weights(b, group).T


def install(monkeypatch):
    alignments = [128]
    vars(sys.modules["deep_gemm"]).update(
        _C=SimpleNamespace(
            get_mk_alignment_for_contiguous_layout=lambda: alignments[-1],
            set_mk_alignment_for_contiguous_layout=alignments.append,
        ),
        set_pdl=lambda on: vars(sys.modules["deep_gemm"]).update(pdl=on),
        m_grouped_fp8_gemm_nt_contiguous=contiguous,
        m_grouped_bf16_gemm_nt_contiguous=contiguous,
        fp8_m_grouped_gemm_nt_masked=masked,
        m_grouped_bf16_gemm_nt_masked=masked,
    )
