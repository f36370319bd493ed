"""Where Hopper has a quantizer of its own: transposing FP8 blocks, which Triton does at half the memory's speed."""

from torch import Tensor

from gemmexp_kernels import backends
from gemmexp_kernels import splits as split_rules
from gemmexp_kernels.backends import Backend, hopper
from gemmexp_kernels.quantized import Quantized
from gemmexp_kernels.splits import Splits


def filled(
    backend: Backend,
    x: Tensor,
    rowwise: Quantized | None,
    columnwise: Quantized,
    splits: Splits | None = None,
    tokens: Tensor | None = None,
) -> bool:
    """Fills the copies, as `quantizer.fill` does, if that kernel can."""
    format, matrices = columnwise.format, (x, *(each.codes for each in (rowwise, columnwise) if each is not None))
    if not (x.is_cuda and x.itemsize == 2 and format.scheme == "block" and all(map(_in_whole_pieces, matrices))):
        return False
    if backends.choose(backend, x.device, format) != "hopper" or hopper.why_no_nvrtc():
        return False
    from gemmexp_kernels.backends.hopper import quantizer

    quantizer.fill(x, rowwise, columnwise, None if splits is None else split_rules.on_device(splits, x.device), tokens)
    return True


def _in_whole_pieces(matrices: Tensor) -> bool:
    """Each row starts and ends at a multiple of 16 bytes, and 32 bits can count such pieces."""
    *outer, inner = matrices.stride()
    sizes = matrices.data_ptr(), *(each * matrices.itemsize for each in (*outer, matrices.shape[-1]))
    return inner == 1 and not any(size % 16 for size in sizes) and outer[-1] * max(matrices.shape[-2], 32) < 2**35
