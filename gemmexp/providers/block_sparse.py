"""The block-sparse op on `gemmexp_kernels.sparse`."""

from collections.abc import Callable
from typing import Any, ClassVar

from gemmexp.ops.block_sparse import HiddenInputs, RouteInputs, TokensInputs, WeightsInputs
from gemmexp.providers.base import Prepared
from gemmexp.spec.case import Case
from gemmexp_kernels import backends, sparse
from gemmexp_kernels.backends import Backend


class OwnBlockSparse:
    backend: ClassVar[Backend]

    def block_sparse_up_fwd(self, case: Case, inputs: HiddenInputs) -> Prepared:
        x, w_t, topology = inputs.x, inputs.w.T, inputs.topology
        return self._product(case, topology, lambda: sparse.sdd(x, w_t, topology, backend=self.backend).data)

    def block_sparse_down_fwd(self, case: Case, inputs: TokensInputs) -> Prepared:
        return self._product(case, inputs.s.topology, lambda: sparse.dsd(inputs.s, inputs.w, backend=self.backend))

    def block_sparse_up_wgrad(self, case: Case, inputs: WeightsInputs) -> Prepared:
        s_t = inputs.s.T
        return self._product(case, s_t.topology, lambda: sparse.dsd(s_t, inputs.x, backend=self.backend))

    block_sparse_down_dgrad = block_sparse_up_fwd
    block_sparse_up_dgrad = block_sparse_down_fwd
    block_sparse_down_wgrad = block_sparse_up_wgrad

    def block_sparse_route(self, case: Case, inputs: RouteInputs) -> Callable[[], Any]:
        return routing(case, inputs, self.backend)

    def _product(self, case: Case, topology: sparse.Topology, call: Callable[[], Any]) -> Prepared:
        return Prepared(call, emulated=backends.choose(self.backend, topology.device, case.recipe.x) == "reference")


def routing(case: Case, inputs: RouteInputs, backend: Backend) -> Callable[[], Any]:
    def call() -> Any:
        routes = sparse.route(inputs.ids, case.groups, backend=backend)
        topology = sparse.topology(routes, case.n, backend=backend)
        gathered = sparse.padded_gather(inputs.x, routes, backend=backend)
        return gathered, sparse.padded_scatter(gathered, routes, inputs.weights, backend=backend), topology.indices

    return call
