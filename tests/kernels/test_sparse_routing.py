"""Routing, against lists that plain Python makes."""

import pytest
import torch

from gemmexp_kernels import sparse
from gemmexp_kernels.sparse import Topology
from tests.manual.pages import examples


def some_ids(target, tokens, top_k, experts):
    """Skewed, with experts that get nothing and choices of no expert."""
    draws = torch.rand(tokens, top_k, generator=torch.Generator().manual_seed(0))
    return torch.where(draws < 0.05, -1, (draws**4 * experts).long() // 2 * 2).to(target.device)


def padded_rows(ids, experts):
    """Each row's choice."""
    sources = []
    for expert in range(experts):
        sources += [choice for choice, chosen in enumerate(ids) if chosen == expert]
        sources += [-1] * (-len(sources) % 128)
    return sources


def test_five_tokens_among_three_experts(target):
    ids, options = torch.tensor([2, 0, 2, 2, 0], device=target.device), {"backend": target.backend}
    assert [each.tolist() for each in sparse.sort(ids, 3, **options)] == [[0, 0, 2, 2, 2], [1, 4, 0, 2, 3]]
    assert sparse.histogram(ids, 3, **options).tolist() == [2, 0, 3]
    # 64 copies of each token fill blocks of 128 as the five would fill blocks of 2.
    routes = sparse.route(ids.repeat_interleave(64), 3, **options)
    assert (routes.destinations[::64, 0] // 64).tolist() == [2, 0, 3, 4, 1]
    spare = [-1] * 4
    assert {
        name: each.tolist() for name, each in sparse.topology(routes, 256, **options).indices._asdict().items()
    } == {
        "offsets": [0, 2, 4, 6, 6, 6],
        "row_indices": [0, 0, 1, 1, 2, 2, *spare],
        "column_indices": [0, 1, 4, 5, 4, 5, *spare],
        "offsets_t": [0, 1, 2, 2, 2, 4, 6],
        "column_indices_t": [0, 0, 1, 2, 1, 2, *spare],
        "block_offsets_t": [0, 1, 2, 4, 3, 5, *spare],
    }


@pytest.mark.parametrize(("tokens", "top_k", "experts", "width"), [(350, 2, 37, 3), (1, 1, 5, 130), (128, 2, 1, 1)])
def test_sort_routes_and_topology(target, tokens, top_k, experts, width):
    ids, options = some_ids(target, tokens, top_k, experts), {"backend": target.backend}
    flat = ids.flatten().tolist()
    sources, routes = padded_rows(flat, experts), sparse.route(ids, experts, **options)
    order, dropped = [choice for choice in sources if choice >= 0], [-1] * flat.count(-1)
    bins, indices = sparse.sort(ids, experts, **options)
    assert (bins.tolist(), indices.tolist()) == ([flat[choice] for choice in order] + dropped, order + dropped)
    assert routes.counts.tolist() == [flat.count(expert) for expert in range(experts)]
    assert routes.sources.tolist() == sources + [-1] * (routes.rows - len(sources))
    rows = [-1 if expert < 0 else sources.index(choice) for choice, expert in enumerate(flat)]
    assert routes.destinations.shape == ids.shape and routes.destinations.flatten().tolist() == rows

    mask = torch.zeros(routes.rows // 128, experts, width, dtype=torch.bool)
    for block_row, choice in enumerate(sources[::128]):
        mask[block_row, flat[choice]] = True
    actual, exact = sparse.topology(routes, 128 * width, **options), Topology.from_mask(mask.flatten(1))
    for array, wanted in zip(actual.indices, exact.indices, strict=True):
        assert array.tolist() == wanted.tolist() + [-1] * (len(array) - len(wanted))


@pytest.mark.parametrize(("top_k", "dtype", "weighted"), [(1, torch.float16, False), (2, torch.bfloat16, True)])
def test_gather_and_scatter(target, top_k, dtype, weighted):
    ids, options = some_ids(target, 70, top_k, 3), {"backend": target.backend}
    routes, x = sparse.route(ids, 3, **options), target.draw("x", 70, 300, dtype=dtype)
    weights = target.draw("weights", 70, top_k, dtype=torch.float32) if weighted else None
    # Rows of padding must not reach the result, whatever they hold.
    y = target.draw("y", routes.rows, 300, dtype=dtype).masked_fill(routes.sources[:, None] < 0, torch.nan)
    gathered, scattered = torch.zeros_like(y), torch.zeros_like(x, dtype=torch.float32)
    for row, choice in enumerate(padded_rows(ids.flatten().tolist(), 3)):
        if choice >= 0:
            weight = weights.flatten()[choice] if weighted else 1
            gathered[row] = x[choice // top_k].float() * weight
            scattered[choice // top_k] += (y[row].float() * weight).to(dtype)
    assert torch.equal(sparse.padded_gather(x, routes, weights, **options), gathered)
    assert torch.equal(sparse.padded_scatter(y, routes, weights, **options), scattered.to(dtype))


def test_the_manuals_example_is_a_mixture_of_experts():
    exec(examples("docs/block_sparse.md")[0].code, names := {})
    x, up, down, weights, ids = (names[name] for name in ("x", "up", "down", "weights", "ids"))
    by_expert = (x.float() @ up.float().view(4, 256, 64).mT).relu() @ down.float().view(4, 256, 64)
    exact = (by_expert[ids, torch.arange(300, device=x.device)[:, None]] * weights[..., None]).sum(1)
    assert (names["y"] - exact).norm() < 2e-3 * exact.norm()


def test_no_tokens(target):
    options, x = {"backend": target.backend}, torch.zeros(0, 64, dtype=torch.float16, device=target.device)
    routes, w = sparse.route(x[:, 0].long(), 2, **options), x.new_ones(256, 64)
    padded = sparse.padded_gather(x, routes, **options)
    s = sparse.sdd(padded, w.T, sparse.topology(routes, 128, **options), **options)
    assert sparse.padded_scatter(sparse.dsd(s, w, **options), routes, **options).shape == (0, 64)
    assert torch.equal(sparse.dsd(s.T, padded, **options), torch.zeros_like(w))


@pytest.mark.gpu
def test_a_graph_of_the_whole_layer_follows_new_ids():
    """With more chunks of ids than one pass of the scan takes, and ids that name no expert."""
    torch.manual_seed(0)
    ids, x = torch.zeros(70_000, 2, dtype=torch.int64, device="cuda"), torch.randn(70_000, 64, device="cuda").half()
    w = torch.randn(5, 128, 64, device="cuda").half() / 8

    def layer():
        routes = sparse.route(ids, 5)
        s = sparse.sdd(sparse.padded_gather(x, routes), w.flatten(0, 1).T, sparse.topology(routes, 128))
        return sparse.padded_scatter(sparse.dsd(s, w.flatten(0, 1)), routes)

    layer()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer()
    ids.random_(-2, 7)
    graph.replay()
    exact = sum((ids == e).sum(1, keepdim=True) * (x.float() @ w[e].float().T @ w[e].float()) for e in range(5))
    assert (y - exact).norm() < 2e-3 * exact.norm()


def test_bad_input_is_named():
    ids, x = torch.tensor([[0, 1], [1, 2]]), torch.zeros(2, 8)
    routes = sparse.route(ids, 3)
    for message, call in {
        "ids must be int32 or int64": lambda: sparse.route(ids.float(), 3),
        "ids must be from 0 to 1, or -1 for no expert, not 2": lambda: sparse.sort(ids, 2),
        "experts must be 1 or more": lambda: sparse.histogram(ids, 0),
        "width must be a positive multiple of 128": lambda: sparse.topology(routes, 100),
        "routes must be Routes": lambda: sparse.padded_gather(x, ids),
        r"x must be .* \[2, hidden\]": lambda: sparse.padded_gather(x[:1], routes),
        r"y must be .* \[384, hidden\]": lambda: sparse.padded_scatter(x, routes),
        r"weights must be .* \[2, 2\]": lambda: sparse.padded_gather(x, routes, torch.ones(2)),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
