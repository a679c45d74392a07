"""How time and memory grow from a chain of 10,000 nodes to one of 100,000.

Each is measured three times, in a new process. Memory is the growth of its peak resident size, so
this needs Linux.
"""

import gc
import multiprocessing
import re
import time
from pathlib import Path

import numpy as np
from onnx import helper

import modelkit as mk

HEADER = "| Work | 100,000 nodes | Time | Memory |\n|---|--:|--:|--:|"
SIZES = 10_000, 100_000


def chain(nodes):
    g = mk.Graph("chain")
    x = g.input("x", mk.float32["N", 4])
    for i in range(nodes // 2):
        x = (x + np.full(4, i, np.float32)).LeakyRelu(alpha=0.1)
    return g.output("y", x).build()


def with_helper(model):
    """The same nodes through onnx.helper alone, to show what caches and the collector add."""
    count = len(model.bundle.proto.graph.node)
    nodes = [helper.make_node("Add", [f"v{i}", f"c{i}"], [f"v{i + 1}"]) for i in range(count)]
    return helper.make_graph(nodes, "chain", [], [])


WORK = {
    "onnx.helper, for comparison": with_helper,
    "build": lambda model: chain(len(model.bundle.proto.graph.node)),
    "check": mk.Model.check,
    "print": mk.Model.to_text,
    "parse": mk.parse,
    "plan and run": lambda model: model.run({"x": np.ones((1, 4), np.float32)}),
    "infer_types": mk.Model.infer_types,
    "rename": lambda model: model.rename({"x": "z"}),
    "extract": lambda model: model.extract(["Add_0"], ["y"]),
    "with_dims": lambda model: model.with_dims(N=1),
    "with_opset": lambda model: model.with_opset(13),
    "inline_functions": mk.Model.inline_functions,
    "sort_nodes": mk.Model.sort_nodes,
    "to_python": mk.to_python,
}


def kilobytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(name, subject, small):
    WORK[name](small)  # Loads what is loaded on first use.
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, start = kilobytes("VmRSS"), time.perf_counter()
    WORK[name](subject)
    return time.perf_counter() - start, kilobytes("VmHWM") - before


def main():
    models = [chain(size) for size in (10, *SIZES)]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name in WORK:
            tiny, *subjects = [model.to_text() for model in models] if name == "parse" else models
            runs = [[pool.apply(measure, (name, s, tiny)) for s in subjects] for _ in range(3)]
            small, large = np.median(runs, axis=0).tolist()
            growth = (big / max(little, 1e-9) for big, little in zip(large, small, strict=True))
            cells = " | ".join(f"{x:.1f}" for x in growth)
            print(f"| {name} | {large[0]:.2f} s, {large[1] / 1024:.0f} MB | {cells} |", flush=True)
