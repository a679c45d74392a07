"""Printing and parsing, beside onnx's C++."""

from functools import partial

import numpy as np
import onnx
from onnx import helper, numpy_helper

import modelkit as mk
from benchmarks.timing import row, seconds


def many_nodes(layers=10_000):
    g = mk.Graph("chain")
    x, weights = g.input("x", mk.float32["N", 16]), g.input("w", mk.float32[16, 16])
    bias = g.input("b", mk.float32[16])
    for _ in range(layers):
        x = (x @ weights + bias).LeakyRelu(alpha=0.1)
    return g.output("y", x).build().proto


def many_weights():
    weights = np.random.default_rng(0).normal(size=2_000_000).astype(np.float32)
    graph = helper.make_graph([], "weights", [], [], [numpy_helper.from_array(weights, "w")])
    return helper.make_model(graph)


def main():
    cases = [("30,000 nodes", many_nodes(), 10), ("2 million float32 weights", many_weights(), 1.5)]
    for label, proto, target in cases:
        printers = (partial(mk.text.to_text, proto), partial(onnx.printer.to_text, proto))
        row(f"Print {label}", *seconds(*printers), target)
        ours = partial(mk.text.parse_model, printers[0]())
        theirs = partial(onnx.parser.parse_model, printers[1]())
        row(f"Parse {label}", *seconds(ours, theirs), target)
