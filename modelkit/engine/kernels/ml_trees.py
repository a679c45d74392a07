"""The three tree ensemble operators, whose attributes are read into a `Forest`."""

from __future__ import annotations

from collections.abc import Sized
from typing import Any, NamedTuple

import numpy as np

from modelkit.engine.binding import widened
from modelkit.engine.checks import check_size
from modelkit.engine.kernels.ml_linear import POST_TRANSFORMS, as_rows, one_of, two_columns
from modelkit.engine.registry import Run, kernel_factory
from modelkit.protos.elements import Array
from modelkit.protos.versions import ML

# Decision trees as flat arrays, which all rows descend together, one level at a time.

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


_Ints = list[int] | None
_Floats = list[float] | None


@kernel_factory("TreeEnsemble", domain=ML, since=5)
def prepare_tree_ensemble(
    *,
    aggregate_function: int,
    leaf_targetids: list[int],
    leaf_weights: Array,
    membership_values: Array | None,
    n_targets: int | None,
    nodes_falseleafs: list[int],
    nodes_falsenodeids: list[int],
    nodes_featureids: list[int],
    nodes_hitrates: Array | None,
    nodes_missing_value_tracks_true: _Ints,
    nodes_modes: Array,
    nodes_splits: Array,
    nodes_trueleafs: list[int],
    nodes_truenodeids: list[int],
    post_transform: int,
    tree_roots: list[int],
) -> Run:
    """Branches and leaves are numbered apart. Here the leaves follow the branches."""
    branches, leaves = len(nodes_featureids), len(leaf_targetids)
    nan_is_true = nodes_missing_value_tracks_true or [0] * branches
    sides = (nodes_truenodeids, nodes_trueleafs), (nodes_falsenodeids, nodes_falseleafs)
    _check_parallel(
        "nodes", nodes_featureids, nodes_modes, nodes_splits, nan_is_true, *sides[0], *sides[1]
    )
    _check_parallel("leaves", leaf_targetids, leaf_weights)
    check_range(nodes_modes, LEAF, "mode")
    check_range(_ints(tree_roots), branches, "node")
    check_range(_ints([aggregate_function]), len(AGGREGATES), "aggregate_function")
    check_range(_ints([post_transform]), len(POST_TRANSFORMS), "post_transform")

    def children(numbers: list[int], are_leaves: list[int]) -> Array:
        positions, is_leaf = _ints(numbers), np.array(are_leaves, bool)
        check_range(positions[is_leaf], leaves, "leaf")
        check_range(positions[~is_leaf], branches, "node")
        return np.where(is_leaf, positions + branches, positions)

    columns = [_ints(nodes_featureids), widened(nodes_splits), *(children(*s) for s in sides)]
    nodes = Nodes(
        np.pad(nodes_modes.astype(np.int64), (0, leaves), constant_values=LEAF),
        *(np.pad(column, (0, leaves)) for column in [*columns, _ints(nan_is_true)]),
    )
    votes = Votes(branches + np.arange(leaves), _ints(leaf_targetids), leaf_weights)
    targets = _target_count(n_targets, leaf_targetids)
    forest = Forest(nodes, _ints(tree_roots), votes, targets, membership_values)
    aggregate = AGGREGATES[aggregate_function]
    transform = list(POST_TRANSFORMS.values())[post_transform]
    return lambda x: transform(forest.scores(widened(x), aggregate)).astype(x.dtype)


@kernel_factory("TreeEnsembleRegressor", domain=ML)
def prepare_tree_regressor(
    *,
    aggregate_function: str,
    base_values: _Floats,
    base_values_as_tensor: Array | None,
    n_targets: int | None,
    nodes_falsenodeids: _Ints,
    nodes_featureids: _Ints,
    nodes_hitrates: _Floats,
    nodes_hitrates_as_tensor: Array | None,
    nodes_missing_value_tracks_true: _Ints,
    nodes_modes: list[str] | None,
    nodes_nodeids: _Ints,
    nodes_treeids: _Ints,
    nodes_truenodeids: _Ints,
    nodes_values: _Floats,
    nodes_values_as_tensor: Array | None,
    post_transform: str,
    target_ids: _Ints,
    target_nodeids: _Ints,
    target_treeids: _Ints,
    target_weights: _Floats,
    target_weights_as_tensor: Array | None,
) -> Run:
    targets = _target_count(n_targets, target_ids)
    weights = _floats("target_weights", target_weights, target_weights_as_tensor)
    forest = _forest_by_ids(
        [nodes_treeids, nodes_nodeids, nodes_featureids, nodes_truenodeids, nodes_falsenodeids],
        nodes_modes or [],
        _floats("nodes_values", nodes_values, nodes_values_as_tensor),
        nodes_missing_value_tracks_true,
        [target_treeids, target_nodeids, target_ids],
        weights,
        targets,
    )
    base, transform = (
        _base(base_values, base_values_as_tensor, targets),
        POST_TRANSFORMS[post_transform],
    )
    return lambda x: transform(forest.scores(x, aggregate_function) + base).astype(np.float32)


@kernel_factory("TreeEnsembleClassifier", domain=ML)
def prepare_tree_classifier(
    *,
    base_values: _Floats,
    base_values_as_tensor: Array | None,
    class_ids: _Ints,
    class_nodeids: _Ints,
    class_treeids: _Ints,
    class_weights: _Floats,
    class_weights_as_tensor: Array | None,
    classlabels_int64s: _Ints,
    classlabels_strings: list[str] | None,
    nodes_falsenodeids: _Ints,
    nodes_featureids: _Ints,
    nodes_hitrates: _Floats,
    nodes_hitrates_as_tensor: Array | None,
    nodes_missing_value_tracks_true: _Ints,
    nodes_modes: list[str] | None,
    nodes_nodeids: _Ints,
    nodes_treeids: _Ints,
    nodes_truenodeids: _Ints,
    nodes_values: _Floats,
    nodes_values_as_tensor: Array | None,
    post_transform: str,
) -> Run:
    """With two classes, converters cast all votes under one id, and mean the second class.

    That score is a probability if no weight is negative and no transform will make it one.
    """
    labels = one_of("classlabels", classlabels_int64s, classlabels_strings)
    weights = _floats("class_weights", class_weights, class_weights_as_tensor)
    forest = _forest_by_ids(
        [nodes_treeids, nodes_nodeids, nodes_featureids, nodes_truenodeids, nodes_falsenodeids],
        nodes_modes or [],
        _floats("nodes_values", nodes_values, nodes_values_as_tensor),
        nodes_missing_value_tracks_true,
        [class_treeids, class_nodeids, class_ids],
        weights,
        len(labels),
    )
    base = _base(base_values, base_values_as_tensor, len(labels))
    transform, voted = POST_TRANSFORMS[post_transform], list(set(class_ids or []))
    is_probability = post_transform in ("NONE", "PROBIT") and not (weights < 0).any()

    def classify(x: Array) -> tuple[Array, Array]:
        scores = ranked = forest.scores(x) + base
        if len(labels) == 2 and len(voted) == 1:
            ranked = two_columns(scores[:, voted], are_probabilities=is_probability)
            scores = ranked if voted == [0] else scores
        # The weights are rounded, so a tie must be judged at their precision.
        best = ranked.astype(weights.dtype).argmax(1)
        return labels[best], transform(scores).astype(np.float32)

    return classify


def _forest_by_ids(
    node_columns: list[_Ints],
    mode_names: list[str],
    splits: Array,
    nan_is_true: _Ints,
    vote_columns: list[_Ints],
    weights: Array,
    targets: int,
) -> Forest:
    """The older operators name a node by its tree's id and its own."""
    trees, ids, features, if_true, if_false = columns = list(map(_ints, node_columns))
    vote_trees, vote_ids, vote_targets = map(_ints, vote_columns)
    nans = _ints(nan_is_true or [0] * len(ids))
    _check_parallel("nodes", *columns, mode_names, splits, nans)
    _check_parallel("votes", vote_trees, vote_ids, vote_targets, weights)
    numbers = {name: number for number, name in enumerate(MODES)}
    modes = _ints([numbers[name] for name in mode_names])
    index, branches = _Index(trees, ids), modes != LEAF
    children = [index.find(trees, np.where(branches, side, ids)) for side in (if_true, if_false)]
    has_parent = np.zeros(len(ids), bool)
    has_parent[np.array(children)[:, branches]] = True
    tops = np.flatnonzero(~has_parent)
    roots = tops[np.unique(trees[tops], return_index=True)[1]]
    nodes = Nodes(modes, features, splits, children[0], children[1], nans)
    votes = Votes(index.find(vote_trees, vote_ids), vote_targets, weights)
    return Forest(nodes, roots, votes, targets)


class _Index:
    """The position of each node, by its tree's id and its own."""

    def __init__(self, trees: Array, ids: Array) -> None:
        if not len(ids):
            raise ValueError("there are no nodes")
        self._trees, self._ids = trees, ids
        self._distinct = np.unique(trees), np.unique(ids)
        keys = self._keys(trees, ids)
        self._order = np.argsort(keys, kind="stable")
        self._sorted = keys[self._order]
        repeats = self._order[1:][np.diff(self._sorted) == 0]
        if repeats.size:
            raise ValueError(f"tree {trees[repeats[0]]} has two nodes {ids[repeats[0]]}")

    def find(self, trees: Array, ids: Array) -> Array:
        found = self._order.take(self._sorted.searchsorted(self._keys(trees, ids)), mode="clip")
        absent = (self._trees[found] != trees) | (self._ids[found] != ids)
        if absent.any():
            raise ValueError(f"tree {trees[absent][0]} has no node {ids[absent][0]}")
        return np.asarray(found)

    def _keys(self, trees: Array, ids: Array) -> Any:
        all_trees, all_ids = self._distinct
        return all_trees.searchsorted(trees) * len(all_ids) + all_ids.searchsorted(ids)


def _target_count(declared: int | None, voted: _Ints) -> int:
    count = max(voted or [0]) + 1 if declared is None else declared
    if count < 1:
        raise ValueError(f"n_targets must be positive, not {count}")
    return count


def _base(listed: _Floats, tensor: Array | None, targets: int) -> Array:
    base = _floats("base_values", listed, tensor)
    if len(base) not in (0, 1, targets):
        raise ValueError(f"base_values must have {targets} values, not {len(base)}")
    return base if len(base) else np.zeros(1)


def _floats(name: str, listed: _Floats, tensor: Array | None) -> Array:
    is_absent = not listed and tensor is None
    return np.zeros(0, np.float32) if is_absent else one_of(name, listed, tensor).ravel()


def _ints(values: _Ints) -> Array:
    return np.array(values or [], np.int64)


def _check_parallel(name: str, *columns: Sized) -> None:
    if len({len(column) for column in columns}) > 1:
        raise ValueError(f"the attributes that describe the {name} differ in length")
