"""Editing: its time beside that of building, and its growth in function calls, which noise cannot
move."""

import time
from functools import partial

import modelkit as mk
from benchmarks.scale import chain
from benchmarks.timing import calls, row, seconds

GROWTH = "| Work | Calls at 300 | Calls at 3,000 | Growth |\n|---|--:|--:|--:|"


def replace_a_twentieth(model):
    g = mk.Graph.from_model(model)
    for node in g.nodes("LeakyRelu")[::10]:
        g.replace(node.outputs[0], node.inputs[0].Tanh())
    return g.build()


def set_attributes(model):
    g = mk.Graph.from_model(model)
    for node in g.nodes("LeakyRelu", nested=True):
        node.attributes["alpha"] = 0.2
    return g.build()


def insert_everywhere(model):
    g = mk.Graph.from_model(model)
    for node in g.nodes("LeakyRelu", nested=True):
        if node.inputs[0].const_value is None:
            node.inputs[0] = node.inputs[0] * 2
    return g.build()


def replace_and_drop(model):
    g = mk.Graph.from_model(model)
    for node in g.nodes("Relu"):
        g.replace(node.outputs[0], node.inputs[0].Tanh())
    for i in range(1, len(model.inputs)):
        g.drop_output(f"y{i}").drop_input(f"x{i}")
    return g.build()


def inline(model):
    return mk.trace(lambda *inputs: mk.inline(model, *inputs), *model.inputs.values())


def wide(count):
    g = mk.Graph("wide")
    for i in range(count):
        g.output(f"y{i}", g.input(f"x{i}", mk.float32["N"]).Relu())
    return g.build()


def unsized_chain(nodes):
    return chain(nodes).with_inputs(x=mk.float32[None, 4])


def chain_in_a_loop(nodes):
    step = partial(mk.inline, chain(nodes))
    return mk.trace(lambda x: mk.loop(lambda i, s: (step(s), None), x, trips=2)[0], "float[N,4]")


WORK = {
    "replace a twentieth of the nodes": (chain, replace_a_twentieth),
    "the same, with a size that has no name": (unsized_chain, replace_a_twentieth),
    "set an attribute of every second node": (chain, set_attributes),
    "the same, in the body of a Loop": (chain_in_a_loop, set_attributes),
    "insert before every second node": (chain, insert_everywhere),
    "the same, in the body of a Loop ": (chain_in_a_loop, insert_everywhere),
    "replace every output, then drop inputs and outputs": (wide, replace_and_drop),
    "inline a model of that many inputs and outputs": (wide, inline),
}


def growth():
    print(f"\n{GROWTH}")
    for name, (make, work) in WORK.items():
        work(make(10))  # Loads what is loaded on first use.
        small, large = (calls(work, make(size)) for size in (300, 3000))
        print(f"| {name.strip()} | {small:,} | {large:,} | {large / small:.1f} |", flush=True)


def main():
    works = partial(replace_a_twentieth, chain(100_000)), partial(chain, 100_000)
    row(
        "Open, replace a twentieth of 100,000 nodes and build",
        *seconds(*works, rounds=3, clock=time.process_time),
    )
    growth()
