"""Decision trees as flat arrays, which all rows descend together, one level at a time."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from modelkit.engine.checks import check_size
from modelkit.engine.kernels.ml_scores import as_rows
from modelkit.protos.elements import Array

MODES = {
    # Whether a value takes the true branch when it is below, at, or above the split.
    "BRANCH_LEQ": (1, 1, 0),
    "BRANCH_LT": (1, 0, 0),
    "BRANCH_GTE": (0, 1, 1),
    "BRANCH_GT": (0, 0, 1),
    "BRANCH_EQ": (0, 1, 0),
    "BRANCH_NEQ": (1, 0, 1),
    "BRANCH_MEMBER": (0, 1, 0),
    "LEAF": (0, 0, 0),
}
"""In the order of TreeEnsemble's numbers for them."""

NOT_EQUAL, MEMBER, LEAF = 5, 6, 7

AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")

_BATCH = 2**16
"""The votes that are counted at once. That many indices stay in the processor's cache."""


class Nodes(NamedTuple):
    """Parallel arrays, with leaves among the nodes. Children are positions in them."""

    modes: Array
    features: Array
    splits: Array
    if_true: Array
    if_false: Array
    nan_is_true: Array


class Votes(NamedTuple):
    """Parallel arrays: the position of a leaf, and what it adds to which target."""

    leaves: Array
    targets: Array
    weights: Array


class Forest:
    def __init__(
        self, nodes: Nodes, roots: Array, votes: Votes, targets: int, members: Array | None = None
    ) -> None:
        """`members` holds the set of each BRANCH_MEMBER node in turn, each ended by NaN."""
        self._roots, self._splits, self._target_count = roots, nodes.splits, targets
        self._is_leaf = nodes.modes == LEAF
        self._features = np.where(self._is_leaf, 0, nodes.features)
        self._width = int(self._features.max(initial=0)) + 1
        check_range(self._features, self._width, "feature")
        self._next = _transitions(nodes)
        self._depth = _depth(nodes)
        self._sets = _Sets(nodes.modes == MEMBER, members) if MEMBER in nodes.modes else None
        self._targets, self._weights = _ballots(votes, len(nodes.modes), targets)

    def scores(self, x: Array, aggregate: str = "SUM") -> Array:
        """For each row and target, the votes combined, in float64. With no vote it is zero."""
        rows = as_rows(x)
        if rows.shape[1] < self._width:
            raise ValueError(f"the trees read {self._width} features, not {rows.shape[1]}")
        check_size([len(rows), self._target_count], np.float64)
        scores = np.empty((len(rows), self._target_count))
        step = max(_BATCH // max(len(self._roots) * self._targets.shape[1], 1), 1)
        for start in range(0, len(rows), step):
            batch = slice(start, start + step)
            scores[batch] = self._count(self._descend(rows[batch]), aggregate)
        return scores / max(len(self._roots), 1) if aggregate == "AVERAGE" else scores

    def _descend(self, rows: Array) -> Array:
        """The leaf that each row reaches in each tree."""
        flat, has_nan = rows.ravel(), np.isnan(rows).any()
        reached = at = np.tile(self._roots, len(rows))
        starts = np.repeat(np.arange(0, rows.size, rows.shape[1]), len(self._roots))
        walkers = np.arange(len(at))
        for level in range(1, self._depth + 1):
            values, splits = flat.take(starts + self._features.take(at)), self._splits.take(at)
            outcomes = (values >= splits).view(np.uint8) + (values > splits)
            if self._sets:
                self._sets.decide(at, values, outcomes)
            if has_nan:
                outcomes[np.isnan(values)] = 3
            at = self._next.take(4 * at + outcomes)
            if level % 4 == 0:  # Few paths are as long as the longest, so drop those that ended.
                reached[walkers] = at
                going = np.flatnonzero(~self._is_leaf.take(at))
                at, starts, walkers = at[going], starts[going], walkers[going]
                if not len(at):
                    break
        reached[walkers] = at
        return reached.reshape(len(rows), len(self._roots))

    def _count(self, leaves: Array, aggregate: str) -> Array:
        shape = (len(leaves), self._target_count + 1)
        firsts = np.arange(0, shape[0] * shape[1], shape[1])[:, None, None]
        cells = (self._targets.take(leaves, 0) + firsts).ravel()
        weights = self._weights.take(leaves, 0).ravel()
        if aggregate in ("SUM", "AVERAGE"):
            totals: Array = np.bincount(cells, weights, shape[0] * shape[1])
        else:
            totals = np.zeros(shape[0] * shape[1])
            totals[cells] = weights
            (np.minimum if aggregate == "MIN" else np.maximum).at(totals, cells, weights)
        return totals.reshape(shape)[:, :-1]


class _Sets:
    """The sets of all BRANCH_MEMBER nodes, as one sorted list of (node, value) pairs."""

    def __init__(self, tests_set: Array, members: Array | None) -> None:
        members = np.zeros(0) if members is None else members.ravel()
        owners, ends = np.flatnonzero(tests_set), np.isnan(members)
        if ends[:-1].sum() + bool(len(members)) != len(owners):
            raise ValueError(f"membership_values must hold {len(owners)} sets")
        self._tests_set = tests_set
        self._pairs = np.sort(_pairs(owners[ends.cumsum()[~ends]], members[~ends]))

    def decide(self, at: Array, values: Array, outcomes: Array) -> None:
        """A member counts as being at the split, and any other value as below it."""
        asked = np.flatnonzero(self._tests_set[at])
        pairs = _pairs(at[asked], values[asked])
        outcomes[asked] = self._pairs.searchsorted(pairs, "right") > self._pairs.searchsorted(pairs)


def _pairs(nodes: Array, values: Array) -> Array:
    """Complex numbers, which NumPy orders by their first part and then their second."""
    return np.stack([nodes, values], 1, dtype=np.float64).view(np.complex128).ravel()


def check_range(numbers: Array, count: int, name: str) -> None:
    outside = numbers[(numbers < 0) | (numbers >= count)]
    if outside.size:
        raise ValueError(f"there is no {name} {outside[0]}")


def _transitions(nodes: Nodes) -> Array:
    """Where a value goes from each node if it is below, at or above the split, or NaN."""
    holds = np.column_stack([np.array(list(MODES.values()))[nodes.modes], nodes.nan_is_true])
    # Nothing is at or above a split of NaN, so the column for "below" serves all numbers.
    unordered = np.isnan(nodes.splits)
    holds[unordered, 0] = nodes.modes[unordered] == NOT_EQUAL
    following = np.where(holds, nodes.if_true[:, None], nodes.if_false[:, None])
    leaves = np.flatnonzero(nodes.modes == LEAF)
    following[leaves] = leaves[:, None]
    return following.ravel()


def _depth(nodes: Nodes) -> int:
    """The most branches on any path. Layers are peeled off from the top, which a cycle resists."""
    branches = nodes.modes != LEAF
    children = np.column_stack([nodes.if_true, nodes.if_false])
    parents = np.bincount(children[branches].ravel(), minlength=len(branches))
    layer, depth = np.flatnonzero(branches & (parents == 0)), 0
    while len(layer):
        below, counts = np.unique(children[layer], return_counts=True)
        parents[below] -= counts
        layer, depth = below[branches[below] & (parents[below] == 0)], depth + 1
    if parents.any():
        raise ValueError("the nodes of a tree form a cycle")
    return depth


def _ballots(votes: Votes, nodes: int, targets: int) -> tuple[Array, Array]:
    """The targets and weights of each node's votes, in rows filled up with a spare target."""
    check_range(votes.targets, targets, "target")
    order = np.argsort(votes.leaves, kind="stable")
    leaves = votes.leaves[order]
    places = np.arange(len(leaves)) - leaves.searchsorted(leaves)
    shape = (nodes, int(places.max(initial=0)) + 1)
    check_size(shape, np.float64)
    chosen, weights = np.full(shape, targets), np.zeros(shape)
    chosen[leaves, places], weights[leaves, places] = votes.targets[order], votes.weights[order]
    return chosen, weights
