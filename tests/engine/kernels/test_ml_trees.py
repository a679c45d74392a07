import operator
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modelkit.errors import RunError
from tests.support.engine import assert_matches_onnxruntime, assert_same, floats, run_op, sample

run = partial(run_op, domain="ai.onnx.ml")

TESTS = {
    "BRANCH_LEQ": operator.le,
    "BRANCH_LT": operator.lt,
    "BRANCH_GTE": operator.ge,
    "BRANCH_GT": operator.gt,
    "BRANCH_EQ": operator.eq,
    "BRANCH_NEQ": operator.ne,
    "BRANCH_MEMBER": lambda value, members: value in members,
}
AGGREGATES = {"AVERAGE": sum, "SUM": sum, "MIN": min, "MAX": max}
TARGETS = 3


def grow(random, modes, depth=0):
    """A leaf is (target, weight). A branch is (mode, feature, split, nan_is_true, true, false)."""
    if depth and random.random() < 0.2 + depth / 25:
        return int(random.integers(TARGETS)), float(random.integers(-99, 99) / 8)
    mode = str(random.choice(modes))
    split = random.choice([-1, 0, 1, 2, np.inf], 2, replace=False).tolist()
    children = [grow(random, modes, depth + 1) for _ in range(2)]
    feature, nan_is_true = random.integers(4).item(), random.integers(2).item()
    return mode, feature, split if "MEMBER" in mode else split[0], nan_is_true, *children


def walk(tree, row):
    while len(tree) > 2:
        mode, feature, split, nan_is_true, if_true, if_false = tree
        holds = nan_is_true if np.isnan(row[feature]) else TESTS[mode](row[feature], split)
        tree = if_true if holds else if_false
    return tree


def predict(trees, x, aggregate):
    votes = [[walk(tree, row) for tree in trees] for row in x.tolist()]
    y = [
        [
            AGGREGATES[aggregate]([w for t, w in row if t == target] or [0])
            for target in range(TARGETS)
        ]
        for row in votes
    ]
    return np.reshape(y, (len(x), TARGETS)) / (len(trees) if aggregate == "AVERAGE" else 1)


def columns(names, rows):
    return dict(zip(names.split(), map(list, zip(*rows, strict=True)), strict=True))


def by_ids(trees, prefix):
    """The attributes of the two older operators."""
    nodes, votes = [], []
    for number, root in enumerate(trees):
        queue = [root]
        for at, tree in enumerate(queue):
            if len(tree) == 2:
                nodes.append((number, at, "LEAF", 0, 0.0, 0, 0, 0))
                votes.append((number, at, *tree))
            else:
                nodes.append((number, at, *tree[:4], len(queue), len(queue) + 1))
                queue += tree[4:]
    names = "treeids nodeids modes featureids values missing_value_tracks_true truenodeids"
    attributes = {f"nodes_{k}": v for k, v in columns(f"{names} falsenodeids", nodes).items()}
    names = "treeids nodeids ids weights"
    return attributes | {f"{prefix}_{k}": v for k, v in columns(names, votes).items()}


def by_position(trees, dtype):
    """The attributes of TreeEnsemble."""
    queue, nodes, leaves, members = list(trees), [], [], []
    for mode, feature, split, nan_is_true, *children in queue:
        links = []
        for child in children:
            place = leaves if len(child) == 2 else queue
            links += [len(place), int(place is leaves)]
            place.append(child)
        if mode == "BRANCH_MEMBER":
            members, split = [*members, *split, np.nan], 0
        nodes.append((list(TESTS).index(mode), feature, split, nan_is_true, *links))
    names = "modes featureids splits missing_value_tracks_true truenodeids trueleafs falsenodeids"
    attributes = {f"nodes_{k}": v for k, v in columns(f"{names} falseleafs", nodes).items()}
    attributes |= columns("leaf_targetids leaf_weights", leaves) | {"membership_values": members}
    for name in ("nodes_splits", "leaf_weights", "membership_values", "nodes_modes"):
        attributes[name] = np.array(attributes[name], np.uint8 if "modes" in name else dtype)
    return attributes | {"tree_roots": list(range(len(trees))), "n_targets": TARGETS}


@st.composite
def forests(draw, modes):
    random = np.random.default_rng(draw(st.integers(0, 9999)))
    chosen = draw(st.lists(st.sampled_from(modes), min_size=1, max_size=3))
    trees = [grow(random, chosen) for _ in range(draw(st.integers(1, 4)))]
    x = random.choice([-1, 0, 0.5, 1, 2, np.inf, np.nan], (draw(st.sampled_from([0, 1, 20])), 4))
    return trees, x


@settings(max_examples=30)
@given(forests(list(TESTS)), st.sampled_from(list(AGGREGATES)), st.sampled_from("efd"))
def test_tree_ensemble_matches_a_plain_walk(forest, aggregate, dtype):
    trees, x = forest
    options = by_position(trees, dtype) | {"aggregate_function": list(AGGREGATES).index(aggregate)}
    ours = run("TreeEnsemble", 5, [x.astype(dtype)], **options)
    assert_same(ours, [predict(trees, x, aggregate).astype(dtype)])


@settings(max_examples=30)
@given(forests(list(TESTS)[:-1]), st.sampled_from(list(AGGREGATES)), st.sampled_from([1, 3]))
def test_regressor_matches_a_plain_walk(forest, aggregate, opset):
    trees, x = forest
    options = by_ids(trees, "target") | {"n_targets": TARGETS, "base_values": [1.0, 2, 3]}
    ours = run("TreeEnsembleRegressor", opset, [x], aggregate_function=aggregate, **options)
    assert_same(ours, [np.add(predict(trees, x, aggregate), [1, 2, 3]).astype(np.float32)])


@settings(max_examples=30)
@given(forests(list(TESTS)[:-2]), st.sampled_from(["NONE", "SOFTMAX", "LOGISTIC"]))
def test_classifier_matches_onnxruntime(forest, transform):
    trees, x = forest
    options = by_ids(trees, "class") | {"base_values": [0.01, 0.02, 0.03], "outputs": 2}
    options |= {"classlabels_strings": [*"abc"], "post_transform": transform}
    assert_matches_onnxruntime(
        "TreeEnsembleClassifier", 3, [x.astype(np.float32)], domain="ai.onnx.ml", **options
    )


def test_many_rows_are_scored_in_batches():
    trees = [grow(np.random.default_rng(seed), ["BRANCH_LEQ"]) for seed in range(9)]
    x = sample([50, 4], np.int32)
    [y] = run("TreeEnsembleRegressor", 3, [np.tile(x, (400, 1))], **by_ids(trees, "target"))
    assert_same(y, np.tile(predict(trees, x, "SUM"), (400, 1)).astype(np.float32))


def stump(if_true, if_false, prefix="class"):
    return by_ids([("BRANCH_GT", 0, 0.0, 0, if_true, if_false)], prefix)


@pytest.mark.parametrize("voted", [0, 1])
@pytest.mark.parametrize(
    ("weights", "transform"),
    [((0.25, 0.75), "NONE"), ((1.0, -2.0), "NONE"), ((1.0, -2.0), "LOGISTIC")],
)
def test_two_classes_with_votes_for_one(voted, weights, transform):
    options = stump(*[(voted, weight) for weight in weights]) | {"post_transform": transform}
    options |= {"classlabels_int64s": [5, 7], "outputs": 2, "domain": "ai.onnx.ml"}
    assert_matches_onnxruntime("TreeEnsembleClassifier", 3, [floats([1], [-1])], **options)


def test_two_classes_with_votes_for_both():
    options = stump((0, 0.25), (1, 0.75)) | {"classlabels_int64s": [5, 7], "outputs": 2}
    ours = run("TreeEnsembleClassifier", 3, [floats([1], [-1])], **options)
    assert [y.tolist() for y in ours] == [[5, 7], [[0.25, 0], [0, 0.75]]]


def test_splits_of_doubles_keep_their_digits():
    options = stump((0, 1.0), (0, 2.0), "target") | {"nodes_values": None}
    options["nodes_values_as_tensor"] = np.array([1 + 1e-12, 0, 0])
    ours = run("TreeEnsembleRegressor", 3, [np.array([[1 + 2e-12], [1 + 1e-12]])], **options)
    assert_same(ours, [floats([1], [2])])


def test_nodes_may_have_any_ids_and_order():
    options = stump((0, 1.0), (0, 2.0), "target") | {"target_nodeids": [2**40, 5]}
    options |= {"nodes_nodeids": [9, 2**40, 5], "nodes_truenodeids": [2**40, 0, 0]}
    options["nodes_falsenodeids"] = [5, 0, 0]
    backwards = {name: values[::-1] for name, values in options.items()}
    assert_same(
        run("TreeEnsembleRegressor", 3, [floats([1], [-1])], **backwards), [floats([1], [2])]
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "form a cycle"),
        ({"nodes_truenodeids": [7, 0, 0]}, "tree 0 has no node 7"),
        ({"nodes_nodeids": [0, 1, 1]}, "tree 0 has two nodes 1"),
        ({"nodes_featureids": [4, 0, 0]}, "read 5 features, not 1"),
        ({"nodes_featureids": [-1, 0, 0]}, "no feature -1"),
        ({"nodes_modes": ["LEQ", "LEAF", "LEAF"]}, "nodes_modes cannot be 'LEQ'"),
        ({"nodes_values": [0.0]}, "differ in length"),
        ({"target_ids": [0, 1], "n_targets": 1}, "no target 1"),
    ],
)
def test_malformed_trees(change, message):
    with pytest.raises(RunError, match=message):
        run(
            "TreeEnsembleRegressor",
            3,
            [floats([1])],
            **stump((0, 1.0), (0, 2.0), "target") | change,
        )
