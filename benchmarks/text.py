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


def deep_transformer(layers=100, width=16):
    """Thousands of nodes and of small tensors, as exporters write them."""
    generator = np.random.default_rng(0)

    def dense(x, *shape):
        weights, bias = (generator.standard_normal(s, np.float32) for s in (shape, shape[1]))
        return x @ weights + bias

    def norm(x):
        centred = x - x.ReduceMean([-1])
        return centred / ((centred**2).ReduceMean([-1]) + 1e-5).Sqrt()

    g = mk.Graph("transformer")
    x = g.input("x", mk.float32["B", "S", width])
    for _ in range(layers):
        q, k, v = (dense(x, width, width) for _ in range(3))
        x = norm(x + (q @ k.Transpose(perm=[0, 2, 1])).Softmax(axis=-1) @ v)
        x = norm(x + dense(dense(x, width, 2 * width).Erf(), 2 * width, width))
    return g.output("y", x).build().proto


def many_weights():
    weights = np.random.default_rng(0).normal(size=2_000_000).astype(np.float32)
    graph = helper.make_graph([], "weights", [], [], [numpy_helper.from_array(weights, "w")])
    return helper.make_model(graph)


def reprinted(text):
    return onnx.printer.to_text(onnx.parser.parse_model(text))


def main():
    cases = [
        ("a deep transformer", deep_transformer(), 2.5),
        ("30,000 nodes", many_nodes(), 3.5),
        ("2 million float32 weights", many_weights(), 1.5),
    ]
    for label, proto, target in cases:
        printers = (partial(mk.text.to_text, proto), partial(onnx.printer.to_text, proto))
        row(f"Print {label}", *seconds(*printers), target)
        ours, theirs = (printer() for printer in printers)
        parsers = partial(mk.text.parse_model, ours), partial(onnx.parser.parse_model, theirs)
        row(f"Parse {label}", *seconds(*parsers), target)
        formatters = partial(mk.text.format, ours), partial(reprinted, theirs)
        row(f"Format {label}", *seconds(*formatters), 2 * target)
