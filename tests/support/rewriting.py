"""Small models, and what rewriting leaves of them."""

from random import Random

import numpy as np

import modelkit as mk
from modelkit.protos.walk import all_nodes


def parse(text, opset=18, ir_version=9):
    """The graph `g`, which may be followed by functions of the domain `local`."""
    imports = f'["" : {opset}, "local" : 1]'
    function = f'<domain: "local", opset_import: {imports}>'
    text = text.replace("FUNCTION", function)
    return mk.parse(f"<ir_version: {ir_version}, opset_import: {imports}>\ng {text}")


def operators(model):
    """The operators of all nodes but constants: in the main graph, its bodies, then functions."""
    nodes = all_nodes(model.bundle.proto)
    return " ".join(node.op_type for node in nodes if node.op_type != "Constant")


def floats(*values):
    return np.array(values, np.float32)


def generate_redundant(seed):
    """A run of the nodes that a simplifier merges or removes, and feeds, some of them empty.

    A node is kept if the first feeds can run it. The others may be refused.
    """
    chance, random = Random(seed), np.random.default_rng(seed)
    shape = [chance.choice(["N", "M", None, 1, 1, 2, 3, 4, 6]) for _ in range(chance.randint(1, 4))]
    all_feeds = []
    for sizes in ([4, 6, 2], [1, 1, 1], [0, 3, 2], [2, 0, 0], [3, 3, 3], [0, 0, 1]):
        named = dict(zip(["N", "M", None], sizes, strict=True))
        data = 3 * random.standard_normal([named.get(size, size) for size in shape])
        all_feeds.append({"x": data.astype(np.float32)})
    g = mk.Graph("redundant", opset=chance.choice([9, 11, 13, 14, 15, 18, 21]))
    values = [g.input("x", mk.float32[tuple(shape)])]
    g.output("first", values[0].Neg())
    for _ in range(14):
        try:
            with g.editing():
                value = _redundant(values[-1], chance.choice(values), chance)
                model = g.output("y", value.Identity(), mk.float32[(None,) * value.ndim]).build()
                model.run(all_feeds[0])
                g.drop_output("y")
            values.append(value)
        except mk.ModelkitError:
            pass
    g.output("y", values[-1]).output("z", chance.choice(values).Identity())
    return g.build(), all_feeds


def _redundant(x, other, chance):
    rank, pick = x.ndim, chance.choice
    axis = chance.randrange(-rank, rank) % rank if rank else 0

    def size():
        source = pick([x, x, other])
        measured = source.Shape().Gather([chance.randrange(max(source.ndim, 1))])
        return pick([measured, measured, measured, measured * 2, [0], [-1], [1], [2], [3]])

    def sizes(count):
        return x.graph.op.Concat(
            *(x.graph.constant(size(), np.int64) for _ in range(count)), axis=0
        )

    def bound():
        return pick([0, 0, 1, 2, 3, -1, -2, 100, -100, 2**63 - 1, 2**63 - 1])

    def cut(value):
        steps = pick([None, None, None, [2], [-1]])
        return value.Slice(starts=[pick([0, 1, bound()])], ends=[bound()], axes=[axis], steps=steps)

    def cast(value):
        return value.Cast(to=pick([mk.float16, mk.float64, mk.float32, mk.bool_]))

    def number():
        shape = pick([(), (1,), (1, 1), (2, 1), (3,)])
        return np.full(shape, pick([0.0, -0.0, 1.0, 1e-9]), np.float32)

    recipes = [
        lambda: x.Reshape(sizes(chance.randint(1, 4))),
        lambda: x.Reshape(sizes(chance.randint(1, 3)), allowzero=pick([None, 1])),
        lambda: x.Reshape(x.graph.op.Concat(sizes(pick([1, 2])), np.array([-1]), axis=0)),
        lambda: x.Reshape(pick([[0, -1], [-1], [-1, 1], [0, 0, -1], [-1, 2], [1, -1, 0]])),
        lambda: x.Reshape(other.Shape()),
        lambda: x.Flatten(axis=chance.randint(0, rank)),
        lambda: x.Unsqueeze(axes=[chance.randint(0, rank)]),
        lambda: x.Squeeze(axes=[axis]),
        lambda: x.Transpose(perm=pick([None, chance.sample(range(rank), rank) or None])),
        lambda: x.Expand(sizes(chance.randint(1, 3))),
        lambda: cut(x),
        lambda: cut(cut(x)),
        lambda: cast(cast(x)).Cast(to=mk.float32),
        lambda: pick([x.Add, x.Sub, x.Mul, x.Div])(number()),
        lambda: pick([x.Neg, x.Relu, x.Reciprocal, x.Identity, x.Dropout])(),
        lambda: x.graph.op.Concat(x, pick([x, other, cut(x)]), axis=axis),
    ]
    return pick(recipes)()
