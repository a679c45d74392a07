"""Seeded, valid models with feeds that fit them, for the tests of laws.

    @pytest.mark.parametrize("seed", seeds(50))  # or a plain loop, with the seed in the message
    def test_a_law(seed):
        case = generate(seed)
        for feeds in case.feeds:
            mk.Model(case.proto).run(feeds)

`MODELKIT_LAW_SCALE=100 pytest ...` gives every law a hundred times as many seeds.

A model passes onnx's full check, and runs for any sizes that are not below their least: the
named sizes N and M are at least 1, while E and some unnamed ones may be 0. No result is random,
and none jumps when an earlier one is rounded otherwise, so a tolerance can compare two runs.
Only onnx and NumPy are used here. To add an operator, see `generated_nodes.py`.
"""

import os
import random
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.support.generated_bodies import BODY_RECIPES
from tests.support.generated_nodes import NODE_RECIPES
from tests.support.generated_scope import BOOL, FLOAT, INT, Free, Scope, Shared, Value

OPSETS = range(9, onnx.defs.onnx_opset_version() + 1)
FEATURES = frozenset({"bodies", "functions", "sequences", "defaults", "symbolic", "empty"})


@dataclass(frozen=True)
class Case:
    seed: int
    opset: int
    proto: onnx.ModelProto
    feeds: list[dict]
    """The first has no size of 0 that could be larger. The second has every size at its least."""


def seeds(count):
    """The seeds of a law: `count` of them, times MODELKIT_LAW_SCALE."""
    return range(round(count * float(os.environ.get("MODELKIT_LAW_SCALE", "1"))))


def generate(seed, *, opset=None, steps=6, feeds=3, without=()):
    """A model of `steps` recipes, each of a few nodes, and `feeds` sets of feeds for it.

    `opset` is one opset, or several to choose from. `without` names `FEATURES` to leave out.
    """
    assert set(without) <= FEATURES, without
    chance = random.Random(seed)
    opset = opset if isinstance(opset, int) else chance.choice(opset or OPSETS)
    shared = Shared(chance, opset, FEATURES - set(without), NODE_RECIPES + BODY_RECIPES)
    main = Scope(shared)
    defaults = _add_inputs(main)
    main.grow(steps)

    unread = [value for value in main.made if value.name not in shared.read]
    if len(unread) > 1 and main.maybe(0.2):
        unread.pop(0)  # A node that nothing needs.
    outputs = dict.fromkeys([*unread, main.made[-1], chance.choice(main.made)])
    graph = main.graph("generated", outputs)
    imports = {"": opset, "local": 1} if shared.functions else {"": opset}
    needed = helper.find_min_ir_version_for([helper.make_opsetid("", opset)])
    proto = helper.make_model(
        graph,
        opset_imports=[helper.make_opsetid(*entry) for entry in imports.items()],
        functions=shared.functions,
        ir_version=max(needed, 9 if shared.functions else 4),
    )
    return Case(seed, opset, proto, [_feeds(main, defaults, index) for index in range(feeds)])


def _add_inputs(main):
    """Give the main graph its inputs. Returns the names of those with a default."""
    chance, features = main.chance, main.shared.features
    named = [Free(1, "N"), Free(1, "M")]
    least = 0 if "empty" in features else 1

    def size():
        if "symbolic" in features and main.maybe(0.45):
            return chance.choice([*named, Free(chance.choice([least, 1]))])
        return least if main.maybe(0.03) else chance.choice([1, 2, 2, 3, 3, 4, 6])

    if "empty" in features:
        named.append(Free(0, "E"))
    for dtype in [FLOAT, *chance.choices([FLOAT, FLOAT, INT, BOOL], k=chance.randint(0, 2))]:
        rank = chance.choice([0, 1, 1, 2, 2, 2, 3, 3, 4, 4])
        main.input(Value(dtype, tuple(size() for _ in range(rank))))
    if "sequences" in features and main.opset >= 11 and main.maybe(0.2):
        length = Free(least, "L", varies=True) if "symbolic" in features else 3
        main.input(Value(FLOAT, (length, 2)[: chance.randint(1, 2)], items=2))
    if "defaults" not in features or main.maybe(0.7):
        return set()
    value = main.input(Value(FLOAT, (2, 3)[: chance.randint(0, 2)]))
    main.initializers.append(numpy_helper.from_array(main.data(FLOAT, value.shape), value.name))
    return {value.name}


def _feeds(main, defaults, index):
    sizes = {}

    def concrete(size):
        if isinstance(size, int):
            return size
        if size.varies or size not in sizes:
            least = max(size.least, 1) if index == 0 else size.least
            sizes[size] = least if index == 1 else main.chance.randint(least, 4)
        return sizes[size]

    def tensor(value):
        return main.data(value.dtype, [concrete(size) for size in value.shape])

    def fed(value):
        if value.items is None:
            return tensor(value)
        return [tensor(value) for _ in range(value.items + index % 2)]

    given = [value for value in main.inputs if value.name not in defaults or index % 2]
    return {value.name: fed(value) for value in given}


def assert_same_results(actual, expected, label="", tolerance=1e-4):
    """Two lists of results agree: in types and shapes exactly, and in floats within rounding."""
    assert len(actual) == len(expected), label
    for ours, theirs in zip(actual, expected, strict=True):
        if isinstance(theirs, list):
            assert_same_results(ours, theirs, label, tolerance)
            continue
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), label
        if theirs.dtype.kind == "f":
            scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
            np.testing.assert_allclose(ours, theirs, 0, tolerance * scale, err_msg=str(label))
        else:
            np.testing.assert_array_equal(ours, theirs, err_msg=str(label))
