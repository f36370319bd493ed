"""How much device memory a case needs."""

from gemmexp.planning.case import Case
from gemmexp.planning.ops import nbytes

_RESULTS = {"fwd": "y", "dgrad": "dx", "wgrad": "dw", "layer_fwd": "y", "layer_step": "y dx dw"}


def least_memory(case: Case) -> int:
    """Bytes of one provider's operands and results, and of the gate's two exact fp32 copies of each result.

    A case that needs more than the device has cannot run. Each further provider adds its own results and workspace.
    """
    elements = {"y": case.m * case.n, "dx": case.m * case.k, "dw": case.groups * case.n * case.k}
    return nbytes(case) + 2 * 4 * sum(elements[name] for name in _RESULTS[case.variant].split())
