"""The block-sparse op on `gemmexp_kernels.sparse`."""

from collections.abc import Callable
from typing import Any

from gemmexp.ops.block_sparse import HiddenInputs, RouteInputs, TokensInputs, WeightsInputs
from gemmexp.providers.base import Prepared
from gemmexp.providers.own_configs import Configured
from gemmexp.spec.case import Case
from gemmexp_kernels import sparse
from gemmexp_kernels.backends import Backend


class OwnBlockSparse(Configured):
    def block_sparse_up_fwd(self, case: Case, inputs: HiddenInputs) -> Prepared:
        x, w_t, topology, choice = inputs.x, inputs.w.T, inputs.topology, self._choice
        return self._prepared(case, x.device, lambda: sparse.sdd(x, w_t, topology, **choice).data)

    def block_sparse_down_fwd(self, case: Case, inputs: TokensInputs) -> Prepared:
        s, w, choice = inputs.s, inputs.w, self._choice
        return self._prepared(case, w.device, lambda: sparse.dsd(s, w, **choice))

    def block_sparse_up_wgrad(self, case: Case, inputs: WeightsInputs) -> Prepared:
        return self.block_sparse_down_fwd(case, TokensInputs(inputs.s.T, inputs.x))

    block_sparse_down_dgrad = block_sparse_up_fwd
    block_sparse_up_dgrad = block_sparse_down_fwd
    block_sparse_down_wgrad = block_sparse_up_wgrad

    def block_sparse_route(self, case: Case, inputs: RouteInputs) -> Callable[[], Any]:
        return routing(case, inputs, self.backend)


def routing(case: Case, inputs: RouteInputs, backend: Backend) -> Callable[[], Any]:
    def call() -> Any:
        routes = sparse.route(inputs.ids, case.groups, backend=backend)
        topology = sparse.topology(routes, case.n, backend=backend)
        gathered = sparse.padded_gather(inputs.x, routes, backend=backend)
        return gathered, sparse.padded_scatter(gathered, routes, inputs.weights, backend=backend), topology.indices

    return call
