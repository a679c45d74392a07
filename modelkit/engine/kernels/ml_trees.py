"""The three tree ensemble operators, whose attributes are read into a `Forest`."""

from __future__ import annotations

from collections.abc import Sized
from typing import Any

import numpy as np

from modelkit.engine.kernels.ml_forest import (
    AGGREGATES,
    LEAF,
    MODES,
    Forest,
    Nodes,
    Votes,
    check_range,
)
from modelkit.engine.kernels.ml_scores import POST_TRANSFORMS, one_of, two_columns
from modelkit.engine.precision import widened
from modelkit.engine.registry import Run, kernel_factory
from modelkit.protos.elements import Array
from modelkit.protos.versions import ML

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
