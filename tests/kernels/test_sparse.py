"""The block-sparse matrix and its GEMMs, against dense ones."""

import pytest
import torch

from gemmexp_kernels import Format, sparse
from gemmexp_kernels.backends import hopper
from gemmexp_kernels.sparse import Matrix, Topology
from gemmexp_kernels.spec import GemmSpec

# Rows of 5, 0, 1, 2 and 3 blocks, so that runs of blocks cross rows in every way; and an empty column.
RAGGED = ["1101101", "0000000", "0000010", "1000001", "0101100"]


def mask_of(rows, device="cpu"):
    return torch.tensor([[digit == "1" for digit in row] for row in rows], device=device)


def random_mask(rows, columns, share, device):
    return (torch.rand(rows, columns, generator=torch.Generator().manual_seed(0)) < share).to(device)


def spread(mask):
    return mask.repeat_interleave(128, 0).repeat_interleave(128, 1)


def dense(target, name, rows, columns, transposed=False, dtype=torch.float16):
    matrix = target.draw(name, rows, columns, dtype=dtype) / 4
    return matrix.T.contiguous().T if transposed else matrix


def check_product(target, assert_near, product, mask, size, a_t, b_t, dtype=torch.float16, config=None):
    """`size` is the one dimension that the sparse matrix lacks. The flags say that an operand is a transposed view."""
    (rows, columns), choice = (128 * blocks for blocks in mask.shape), {"backend": target.backend, "config": config}
    if product == "sdd":
        a, b = dense(target, "a", rows, size, a_t, dtype), dense(target, "b", size, columns, b_t, dtype)
        actual = sparse.sdd(a, b, Topology.from_mask(mask), **choice).to_dense()
        assert_near(actual, a.float() @ b.float() * spread(mask))
        return
    values, transposed = dense(target, "s", rows, columns, dtype=dtype), a_t if product == "dsd" else b_t
    s = Matrix.from_dense(values, Topology.from_mask(mask.T).T if transposed else Topology.from_mask(mask))
    if product == "dsd":
        b = dense(target, "b", columns, size, b_t, dtype)
        actual, exact = sparse.dsd(s, b, **choice), (values * spread(mask)).float() @ b.float()
    else:
        a = dense(target, "a", size, rows, a_t, dtype)
        actual, exact = sparse.dds(a, s, **choice), a.float() @ (values * spread(mask)).float()
    assert actual.dtype == dtype and actual.is_contiguous()
    assert_near(actual, exact)


def test_the_indices_are_block_csr_and_a_transpose_copies_nothing():
    topology = Topology.from_mask(mask_of(["101", "000", "110"]))
    assert [array.tolist() for array in topology.indices] == [
        *([0, 2, 2, 4], [0, 0, 2, 2], [0, 2, 0, 1]),
        *([0, 2, 3, 4], [0, 2, 2, 0], [0, 2, 3, 1]),
    ]
    values = torch.randn(640, 896).half()
    matrix = Matrix.from_dense(values, Topology.from_mask(mask_of(RAGGED)))
    assert matrix.T.shape == (896, 640) and matrix.T.data is matrix.data
    assert matrix.T.topology.indices is matrix.topology.indices
    assert torch.equal(matrix.to_dense(), values * spread(mask_of(RAGGED)))
    assert torch.equal(matrix.T.to_dense(), matrix.to_dense().T)


@pytest.mark.parametrize(("a_t", "b_t"), [(False, False), (False, True), (True, False), (True, True)])
@pytest.mark.parametrize("product", ["sdd", "dsd", "dds"])
def test_any_topology_in_any_orientation(target, assert_near, product, a_t, b_t):
    dtype = torch.bfloat16 if a_t != b_t else torch.float16
    check_product(target, assert_near, product, mask_of(RAGGED, target.device), 136, a_t, b_t, dtype)


@pytest.mark.parametrize("target", [pytest.param("hopper-cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize(("a_t", "b_t"), [(False, False), (False, True), (True, False)])
@pytest.mark.parametrize("product", ["sdd", "dsd", "dds"])
def test_every_tile_on_hopper(target, assert_near, product, a_t, b_t):
    """Several tiles for each CTA, empty rows and columns among them, and lines of more blocks than a warp has lanes.

    Neighbouring lines agree wholly, in their first blocks, or not at all, and the last has no neighbour.
    """
    mask = random_mask(67, 69, 0.1, target.device)
    mask[5], mask[:, 7] = True, True
    mask[20:22, 30:], mask[30:, 20:22] = True, True
    mask[20:22, :30], mask[:30, 20:22], mask[21, 50], mask[50, 21] = False, False, False, False
    mask[3], mask[:, 3] = mask[2], mask[:, 2]
    mask[::9], mask[:, ::11] = False, False
    configs = hopper.candidates(GemmSpec(product, Format("fp16"), Format("fp16"), "fp16"))
    assert len(configs) >= 4
    for config in configs:
        check_product(target, assert_near, product, mask, 328 if product == "sdd" else 1160, a_t, b_t, config=config.id)


def test_sdd_takes_a_transposed_topology(target, assert_near):
    mask = mask_of(["011", "110"], target.device)
    a, b = dense(target, "a", 384, 64), dense(target, "b", 64, 256)
    actual = sparse.sdd(a, b, Topology.from_mask(mask).T, backend=target.backend)
    assert_near(actual.to_dense(), a.float() @ b.float() * spread(mask.T))


def test_what_tma_cannot_address_goes_to_triton(target, assert_near):
    s = Matrix.from_dense(dense(target, "s", 256, 256), Topology.from_mask(mask_of(["01", "11"], target.device)))
    b = dense(target, "b", 256, 14)[:, ::2]
    if target.backend == "hopper":
        with pytest.raises(ValueError, match="each column of b must be contiguous"):
            sparse.dsd(s, b, backend="hopper")
    actual = sparse.dsd(s, b, backend="auto" if target.backend == "hopper" else target.backend)
    assert_near(actual, s.to_dense().float() @ b.float())


def test_empty_sums_are_zero(target):
    none, one = (Topology.from_mask(mask_of([row], target.device)) for row in ("00", "01"))
    a, b, backend = dense(target, "a", 128, 8), dense(target, "b", 8, 256), target.backend
    empty = sparse.sdd(a, b, none, backend=backend)
    assert torch.equal(sparse.dsd(empty, b.T, backend=backend), torch.zeros_like(a))
    assert torch.equal(sparse.dds(a.T, empty, backend=backend), torch.zeros_like(b))
    assert torch.equal(sparse.sdd(a[:, :0], b[:0], one, backend=backend).data, a.new_zeros(1, 128, 128))


@pytest.mark.parametrize("width", [4224, 14336])
def test_wide_experts_equal_the_dense_product_of_each(target, assert_near, width):
    """With three experts of 14336, a column passes 2^15."""
    counts, hidden, backend = (0, 130, 5) if target.device.type == "cuda" else (0, 0, 5), 64, target.backend
    ids = torch.arange(3).repeat_interleave(torch.tensor(counts)).to(target.device)
    x, w = dense(target, "x", len(ids), hidden), dense(target, "w", 3 * width, hidden) / 32
    routes = sparse.route(ids, 3, backend=backend)
    padded = sparse.padded_gather(x, routes, backend=backend)
    s = sparse.sdd(padded, w.T, sparse.topology(routes, width, backend=backend), backend=backend)
    y = sparse.padded_scatter(sparse.dsd(s, w, backend=backend), routes, backend=backend)
    # The interpreter would take a minute over the empty block columns.
    dw = sparse.dsd(s.T, padded, backend=backend if target.device.type == "cuda" else "reference")
    hidden_rows = s.to_dense()[routes.destinations[:, 0]]
    for expert, columns in enumerate(torch.arange(3 * width, device=target.device).split(width)):
        x_e, w_e, s_e = x[ids == expert].float(), w[columns].float(), hidden_rows[ids == expert][:, columns].float()
        assert_near(dw[columns], s_e.T @ x_e)
        if counts[expert]:
            assert_near(s_e, x_e @ w_e.T)
            assert_near(y[ids == expert], s_e @ w_e)


@pytest.mark.parametrize(
    "target", [pytest.param(name, marks=pytest.mark.gpu) for name in ("triton-cuda", "hopper-cuda")], indirect=True
)
def test_offsets_past_2_to_the_31(target, assert_near):
    rows, columns, backend = 128 * 129, 128 * 1024, target.backend
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB")
    a, b = dense(target, "a", rows, 64), dense(target, "b", columns, 64) / 64
    s = sparse.sdd(a, b.T, Topology.from_mask(a.new_ones(129, 1024, dtype=torch.bool)), backend=backend)
    last_rows = s.data[-1024:].transpose(0, 1).flatten(1).float()
    last_columns = s.data[1023::1024].flatten(0, 1).float()
    assert_near(last_rows, a[-128:].float() @ b.float().T)
    assert_near(sparse.dsd(s, b, backend=backend)[-128:], last_rows @ b.float())
    assert_near(sparse.dsd(s.T, a / 16, backend=backend)[-128:], last_columns.T @ (a / 16).float())
    # The same numbers as a dense matrix, of which the last block row is copied to the last of another.
    tall, mask = s.data.view(rows, columns), torch.zeros(129, 129, dtype=torch.bool, device=target.device)
    mask[-1, -1] = True
    identity = Matrix(torch.eye(128, dtype=a.dtype, device=a.device)[None], Topology.from_mask(mask))
    assert torch.equal(sparse.dsd(identity, tall, backend=backend)[-128:], tall[-128:])


def test_bad_input_is_named():
    topology, x = Topology.from_mask(mask_of(["01", "11"])), torch.zeros(256, 256, dtype=torch.float16)
    s = Matrix.from_dense(x, topology)
    for message, call in {
        "mask must be torch.bool": lambda: Topology.from_mask(torch.ones(2, 2)),
        r"column_indices must be torch.int32 \[3\]": lambda: Topology(
            topology.indices._replace(column_indices=topology.indices.column_indices.short())
        ),
        r"data must be fp16 or bf16 \[3, 128, 128\]": lambda: Matrix(s.data[:2], topology),
        "data must be contiguous": lambda: Matrix(s.data.mT, topology),
        r"dense must be \[256, 256\]": lambda: Matrix.from_dense(x[:128], topology),
        "topology must be a Topology, not a Matrix": lambda: sparse.sdd(x, x, s),
        r"the product is \[128, 256\], but the topology": lambda: sparse.sdd(x[:128], x, topology),
        "a must be a sparse Matrix": lambda: sparse.dsd(x, x),
        "a must be a dense matrix": lambda: sparse.dds(s, s),
        "b must be a dense matrix of fp16 or bf16": lambda: sparse.dsd(s, x.float()),
        "must have one type": lambda: sparse.dsd(s, x.bfloat16()),
        r"must be \[m, k\] and \[k, n\]": lambda: sparse.dds(x[:, :128], s),
        "compute capability 9.0": lambda: sparse.dsd(s, x, backend="hopper"),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
