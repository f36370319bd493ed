"""How much device memory a case needs."""

from gemmexp.planning.ops import nbytes
from gemmexp.spec.case import Case

_RESULTS = {
    "grouped": {"dgrad": "dx", "wgrad": "dw", "layer_step": "y dx dw"},
    "block_sparse": {"up_dgrad": "dx", "down_fwd": "dx", "up_wgrad": "dw", "down_wgrad": "dw", "route": "dx dx"},
    "quantize": {"plain": "q", "ring": "q", "dual": "q q"},
}
"""The shapes of a variant's results, where they are not y's."""


def least_memory(case: Case) -> int:
    """Bytes of one provider's operands and results, and of the gate's two exact fp32 copies of each result.

    A case that needs more than the device has cannot run. Each further provider adds its own results and workspace.
    """
    m, n, k = case.m, case.n, case.k
    elements = {"y": m * n, "dx": m * k, "dw": case.groups * n * k, "q": n * k}
    results = _RESULTS.get(case.op, {}).get(case.variant, "y").split()
    return nbytes(case) + 2 * 4 * sum(elements[name] for name in results)
