"""The block-sparse kernels in each form that changes their code, for compiling with no GPU."""

import itertools

import torch

from gemmexp_kernels import sparse
from gemmexp_kernels.sparse.on_hopper import STRIPS, config

# Each schedule, strip and pair of orientations. The two types differ in one word of two instructions.
SPARSE_CONFIGS = [
    config(schedule, torch.bfloat16 if a_t and not b_t else torch.float16, strip, a_t, b_t)
    for schedule, strip, a_t, b_t in itertools.product(("sdd", "dsd", "dds"), STRIPS, (False, True), (False, True))
]


def launch_sparse(arch):
    """To be called where Triton only compiles, so no result is used as an index on the host."""
    in_triton, x = {"backend": "triton"}, torch.zeros(256, 256, dtype=torch.float16)
    s = sparse.sdd(x, x.T, sparse.Topology.from_mask(torch.eye(2, dtype=torch.bool)), **in_triton)
    sparse.dsd(s, x, **in_triton)
    sparse.dsd(s.T, x, **in_triton)
    if arch == 90:
        sparse.dds(x, s, **in_triton)
        routes, weights = sparse.route(torch.zeros(256, 2, dtype=torch.int64), 64, **in_triton), torch.ones(256, 2)
        sparse.topology(routes, 256, **in_triton)
        sparse.padded_scatter(sparse.padded_gather(x, routes, **in_triton), routes, weights, **in_triton)
