"""How work and memory grow with a chain of nodes.

Time and memory are measured in a new process. Memory is the growth of its peak resident size, so
this needs Linux. Time grows unevenly as a model outgrows the caches, so work is counted in calls.
"""

import gc
import multiprocessing
import re
import time
from pathlib import Path

import numpy as np
from onnx import helper

import modelkit as mk
from benchmarks.timing import calls

HEADER = "| Work | 100,000 nodes | Growth of calls | Growth of memory |\n|---|--:|--:|--:|"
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
    "sort_nodes": mk.Model.sort_nodes,
    "to_python": mk.to_python,
}


def kilobytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(name, subject, small):
    WORK[name](small)  # Loads what is loaded on first use.
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, start = kilobytes("VmRSS"), time.process_time()
    WORK[name](subject)
    return time.process_time() - start, kilobytes("VmHWM") - before


def main():
    models = [chain(size) for size in (10, 1000, *SIZES)]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name, work in WORK.items():
            tiny, few, *subjects = [m.to_text() for m in models] if name == "parse" else models
            (_, little), (seconds, memory) = (
                pool.apply(measure, (name, s, tiny)) for s in subjects
            )
            work(tiny)
            growth = f"{calls(work, subjects[0]) / calls(work, few):.1f} | {memory / little:.1f}"
            print(f"| {name} | {seconds:.1f} s, {memory / 1024:.0f} MB | {growth} |", flush=True)
