"""Which part of a job's tensor a rank's row covers, so that rows can be joined later without a collective."""

from __future__ import annotations

import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from monitor.stats.moments import Indices
from monitor.tags import APPLIED_NORM, GRAD_NORM, UPDATE_RATIO, WEIGHT_NORM


class Share(NamedTuple):
    """Piece `shard` of `shards`. Ranks with the same piece hold replicas.

    With no `shards`, the values are the rank's own data, and `shard` is the lowest rank that may have the same.
    """

    shard: int
    shards: int
    #: Tells apart two ways of cutting into as many pieces, such as along either side of a square mesh.
    cut: str = ""


WHOLE = Share(0, 1)
#: Whole, and possibly this rank's own, as an expert is: DDP has been told to leave it alone.
OUTSIDE_DDP = Share(0, 0, "outside DDP")
#: The share of a parameter that is all on other ranks. No row has it, but it must not pass for a replica.
ELSEWHERE = Share(-1, 1, "flat")
OWN = Share(-1, 0)
#: One term of a sum over ranks. The statistics of the terms say nothing exact of the sum.
PARTIAL = Share(0, -1, "partial")

#: Kinds with the shape of a parameter. All others come from the rank's own data.
PARAMETER_KINDS = frozenset({"grad", "grad_applied", "weight", "update", "state"})
#: The label of the norm of a rank that has no row of some kind.
NO_PORTION = "none"
#: Begins the name of a portion that ranks hold replicas of only if its norm is the very same.
OWN_PORTION = "own-"
#: The tag of each kind's norm over the whole model.
NORM_TAGS = {
    "grad": GRAD_NORM,
    "grad_applied": APPLIED_NORM,
    "weight": WEIGHT_NORM,
}


def overview_of(norms: dict[str, float]) -> dict[str, float]:
    """The tags that follow from the whole model's norms, given by kind."""
    tags = {tag: norms[kind] for kind, tag in NORM_TAGS.items() if kind in norms}
    if "update" in norms and norms.get("weight"):
        tags[UPDATE_RATIO] = norms["update"] / norms["weight"]
    return tags


class ShareTable:
    """Each key's share. The training thread sets them, and the writer thread reads them as columns."""

    def __init__(self, keys: Sequence[tuple[str, str]]) -> None:
        self._keys = keys
        self._given: dict[int | None, Share] = {}
        #: For each cut: a name that is the same on just those ranks that hold the same pieces of trained parameters.
        self.replica_groups: dict[str, str] = {}
        self._version = 0
        self._columns: tuple[int, NDArray[np.int32]] = self._version, np.empty((0, 2), np.int32)
        self._portions = self._version, np.empty(0, np.int32), list[str]()

    def __getitem__(self, key_id: int) -> Share:
        default = WHOLE if self._keys[key_id][0] in PARAMETER_KINDS else self.of_own_data
        return self._given.get(key_id, default)

    @property
    def of_own_data(self) -> Share:
        return self._given.get(None, OWN)

    def __setitem__(self, key_id: int | None, share: Share) -> None:
        """None stands for every key of the rank's own data that has no share of its own."""
        if self._given.get(key_id) != share:
            self._given[key_id] = share
            self._version += 1

    def columns(self, key_ids: Indices) -> NDArray[np.int32]:
        """`shard` and `shards` of each key."""
        version, (cached_version, columns) = self._version, self._columns
        columns = columns if version == cached_version else columns[:0]
        if added := [self[key_id][:2] for key_id in range(len(columns), len(self._keys))]:
            columns = np.vstack([columns, np.array(added, np.int32)])
        self._columns = version, columns
        return columns.take(key_ids, axis=0).T

    def portions(self, key_ids: Indices) -> tuple[NDArray[np.int32], list[str]]:
        """For each key, an index into a list of labels of this rank's portions of the model.

        A portion is the pieces of one kind that were cut in one way. Its label is the same on just those ranks
        that hold the same pieces, so a norm over the job counts each label once.
        """
        version, (cached_version, indices, labels) = self._version, self._portions
        if version != cached_version or key_ids.max() >= len(indices):
            keys = list(self._keys)
            members: dict[tuple[str, str, str], list[int]] = defaultdict(list)
            for key_id, (kind, name) in enumerate(keys):
                if kind in PARAMETER_KINDS:
                    # DDP may ignore replicas beside experts. Names that differ only in an index go together.
                    family = re.sub(r"\.\d+", "", name) if self[key_id] == OUTSIDE_DDP else ""
                    members[kind, self[key_id].cut, family].append(key_id)
            indices, labels = np.zeros(len(keys), np.int32), []
            for (kind, cut, _), ids in members.items():
                indices[ids] = len(labels)
                pieces = ascii(sorted({(keys[key_id][1], self[key_id].shard) for key_id in ids}))
                digest = hashlib.blake2b(pieces.encode(), digest_size=8).hexdigest()
                name = {PARTIAL.cut: cut, OUTSIDE_DDP.cut: OWN_PORTION + digest}.get(cut, digest)
                labels.append(f"{kind}/{name}")
            self._portions = version, indices, labels
        return indices.take(key_ids), labels


def share_of_run(start: int, length: int, rank: int, partition_size: int) -> Share:
    """For a parameter at `start` of a flat buffer that is cut into equal partitions, one for each rank."""
    first, last = start // partition_size, (start + length - 1) // partition_size
    return Share(rank - first, last - first + 1, "flat")
