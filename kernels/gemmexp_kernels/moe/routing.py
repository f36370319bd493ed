"""The router's choices, sorted by expert."""

from typing import NamedTuple

import torch


class Routing(NamedTuple):
    """All int32. The sort is stable, and drops each choice whose id is not that of an expert here.

    On a GPU there is a sorted row for every choice, since the host does not know how many are dropped. The rows
    beyond the counts' sum are *dead*: -1 here, and never written in any tensor of sorted rows.
    """

    counts: torch.Tensor
    """[experts]: the splits of the sorted rows."""
    tokens: torch.Tensor
    """[sorted rows]: each one's token."""
    choices: torch.Tensor
    """[sorted rows]: each one's index in the flattened [tokens, top_k]."""
    rows: torch.Tensor
    """[tokens, top_k]: each choice's sorted row, or -1."""

    def fitted(self) -> "Routing":
        """Without the dead rows if the counts are on the host, where splits must sum to the rows."""
        if self.counts.device.type != "cpu":
            return self
        live = int(self.counts.sum())
        return self._replace(tokens=self.tokens[:live], choices=self.choices[:live])


def empty_routing(ids: torch.Tensor, experts: int) -> Routing:
    shapes = (experts,), (ids.numel(),), (ids.numel(),), ids.shape
    return Routing(*(ids.new_empty(shape, dtype=torch.int32) for shape in shapes))
