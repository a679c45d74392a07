"""A random edit is refused and changes nothing, or gives a valid model with true declarations."""

import contextlib
import random
import warnings
from collections import Counter

import numpy as np

import modelkit as mk
from tests.support.generated import generate, seeds
from tests.support.inference import assert_declarations_hold

CHANGES = [
    lambda x: x.Identity(),
    lambda x: x * 2,
    lambda x: x[None],
    lambda x: x[:1],
    lambda x: x.T,
    lambda x: x.astype(np.float64),
    lambda x: np.concatenate([x, x]),
    lambda x: x.Compress(x.reshape(-1) > 0),
    lambda x: x.const_value[::-1].copy() if x.const_value is not None and x.ndim else x.sum(),
    lambda x: mk.cond(x.sum() > 0, lambda: x, lambda: x + x),
]


def plan_edit(g, chance):
    """A function that makes one edit. The nodes that it needs are made here."""
    nodes = g.nodes(nested=True)
    node = chance.choice(nodes)
    position = chance.randrange(len(node.inputs) or 1)
    old = chance.choice([v for v in (*node.inputs, *node.outputs) if v is not None])
    other = chance.choice([v for v in chance.choice(nodes).outputs if v is not None])
    match chance.randrange(5):
        case 0 if numbers := [k for k, v in node.attributes.items() if type(v) in (int, float)]:
            key = chance.choice(numbers)
            return lambda: node.attributes.update({key: chance.choice([None, 0, 1, -1, 7])})
        case 1 if node.inputs:
            return lambda: node.inputs.__setitem__(position, other)
        case 2 if node.inputs and node.inputs[position] is not None:
            new = chance.choice(CHANGES)(node.inputs[position])
            return lambda: node.inputs.__setitem__(position, new)
        case 3:
            return lambda: g.replace(old, other)
    new = chance.choice(CHANGES)(old)
    return lambda: g.replace(old, new)


def check_case(seed, counts):
    chance, case = random.Random(seed), generate(seed, opset=range(13, 22))
    model = mk.Model(case.proto).infer_types()
    g = mk.Graph.from_model(model)
    for name in g.outputs if seed % 2 else ():
        g.output(name, g.value(name))
    model = g.build()
    for _ in range(6):
        try:
            edit = plan_edit(g, chance)
        except mk.BuildError:
            continue
        try:
            # A warning says that `build` would refuse the edit. As an error, it undoes it.
            with warnings.catch_warnings(action="error"):
                edit()
        except (mk.BuildError, UserWarning):
            counts["refused"] += 1
            assert g.build().proto == model.proto
            continue
        counts["accepted"] += 1
        model = g.build()
        model.check()
        for feeds in case.feeds:
            with contextlib.suppress(mk.RunError):  # An edit may need sizes that these lack.
                assert_declarations_hold(model, feeds, max_trips=50)
                counts["run"] += 1


def test_random_edits():
    counts = Counter()
    for seed in seeds(40):
        try:
            check_case(seed, counts)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    print(counts)
    assert min(counts["refused"], counts["accepted"], counts["run"]) > len(seeds(40))
