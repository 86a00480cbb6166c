"""Finds this rank's piece of a DTensor, and its share of the whole. Starts no collective."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from torch import Tensor

from monitor import torch_private
from monitor.records import KeyTable
from monitor.shares import PARAMETER_KINDS, PARTIAL, WHOLE, Share


class LocalPieces:
    def __init__(self, key_table: KeyTable) -> None:
        self._key_table = key_table
        self._shares: dict[tuple[Any, ...], Share | None] = {}

    def of(self, key_id: int, tensor: Tensor) -> Tensor | None:
        """Notes the key's share, too. None on a rank outside the tensor's mesh."""
        if (distributed := torch_private.as_distributed(tensor)) is None:
            return tensor
        local, mesh, placements = distributed
        if (share := self._share(mesh, placements, self._key_table.keys[key_id].kind in PARAMETER_KINDS)) is None:
            return None
        self._key_table.shares[key_id] = share
        return local

    def share_of_parameter(self, tensor: Tensor) -> Share | None:
        distributed = torch_private.as_distributed(tensor)
        return WHOLE if distributed is None else self._share(*distributed[1:], True)

    def _share(self, *layout: Any) -> Share | None:
        try:
            return self._shares[layout]
        except KeyError:
            return self._shares.setdefault(layout, _share_of(*layout))

    def forget(self) -> None:
        """A mesh keeps its process groups alive."""
        self._shares.clear()


def lowest_rank_along(mesh: Any, dimensions: list[int]) -> int:
    """Among the ranks whose place in the mesh differs from this one's only along these dimensions."""
    with torch_private.unobserved():
        ranks = np.array(mesh.mesh.tolist())
    index = [slice(None) if dimension in dimensions else at for dimension, at in enumerate(mesh.get_coordinate())]
    return int(ranks[tuple(index)].min())


def _share_of(mesh: Any, placements: tuple[Any, ...], is_parameter: bool) -> Share | None:
    if (coordinate := mesh.get_coordinate()) is None:
        return None
    cut = [index for index, each in enumerate(placements) if not each.is_replicate() and mesh.size(index) > 1]
    if any(placements[index].is_partial() for index in cut):
        return PARTIAL
    if not is_parameter:
        # The mesh knows nothing of data parallelism around it, so its ranks are not all that have this key.
        return Share(lowest_rank_along(mesh, [index for index in range(mesh.ndim) if index not in cut]), 0)
    sizes = [mesh.size(index) for index in cut]
    shard = sum(coordinate[index] * math.prod(sizes[position + 1 :]) for position, index in enumerate(cut))
    return Share(shard, math.prod(sizes), f"{mesh.mesh_dim_names} {tuple(mesh.shape)} {cut}" if cut else "")
