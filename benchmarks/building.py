"""Building and checking, beside onnx.helper with one full check, and spox."""

import itertools
import runpy
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import spox
import spox.opset.ai.onnx.v21 as spox_op
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

import modelkit as mk
from benchmarks.timing import in_new_process, row, seconds

LAYERS = 1000


def dense_layers(widths):
    random = np.random.default_rng(0)
    pairs = itertools.pairwise(widths)
    return [(random.random((m, n), np.float32), random.random(n, np.float32)) for m, n in pairs]


def with_modelkit(layers, batch="N"):
    g = mk.Graph("chain")
    x = g.input("x", mk.float32[batch, len(layers[0][0])])
    for weights, bias in layers:
        x = (x @ weights + bias).LeakyRelu(alpha=0.1)
    return g.output("y", x).build()


def with_helper(layers):
    nodes, tensors, x = [], [], "x"
    for i, (weights, bias) in enumerate(layers):
        if i == 0 or weights is not layers[i - 1][0]:
            tensors.append(numpy_helper.from_array(weights, w := f"w{i}"))
            tensors.append(numpy_helper.from_array(bias, b := f"b{i}"))
        nodes.append(helper.make_node("MatMul", [x, w], [f"m{i}"]))
        nodes.append(helper.make_node("Add", [f"m{i}", b], [f"a{i}"]))
        nodes.append(helper.make_node("LeakyRelu", [f"a{i}"], [x := f"y{i}"], alpha=0.1))
    first = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["N", len(layers[0][0])])
    last = helper.make_tensor_value_info(x, TensorProto.FLOAT, ["N", len(layers[-1][1])])
    graph = helper.make_graph(nodes, "chain", [first], [last], tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])
    onnx.checker.check_model(model, full_check=True)
    return model


def with_spox(layers):
    x = first = spox.argument(spox.Tensor(np.float32, ("N", len(layers[0][0]))))
    for i, (weights, bias) in enumerate(layers):
        if i == 0 or weights is not layers[i - 1][0]:
            w, b = spox_op.const(weights), spox_op.const(bias)
        x = spox_op.leaky_relu(spox_op.add(spox_op.matmul(x, w), b), alpha=0.1)
    return spox.build({"x": first}, {"y": x})


def main():
    tied, own = dense_layers([16, 16]) * LAYERS, dense_layers([16] * (LAYERS + 1))
    for label, layers in (("one pair of weights", tied), ("2,000 weights", own)):
        ours = seconds(partial(with_modelkit, layers), 15)
        work = f"3,000 nodes with {label}, beside"
        row(f"{work} onnx.helper", ours, seconds(partial(with_helper, layers), 15), 3)
        row(f"{work} spox", ours, seconds(partial(with_spox, layers), 3), 0.1)

    # No two layers are alike, and a new name for the batch defeats the cache between repeats.
    different = dense_layers(
        [width for i in range(LAYERS // 2) for width in (i + 5, 1 + i % 4)] + [3]
    )
    names = (f"N{i}" for i in itertools.count())
    ours = seconds(lambda: with_modelkit(different, next(names)))
    row(
        "3,000 nodes of differing shapes, beside onnx.helper",
        ours,
        seconds(lambda: with_helper(different)),
    )

    example = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "minilm.py"))
    weights = load_file(hf_hub_download(example["REPOSITORY"], "model.safetensors"))
    proto = example["build"](weights).proto
    ours = seconds(lambda: example["build"](weights))
    peer = seconds(lambda: onnx.checker.check_model(proto, full_check=True))
    row("The MiniLM example, beside one full check of it", ours, peer)

    ours, peer = (in_new_process("", f"import {name}", 15) for name in ("modelkit", "onnx"))
    row("`import modelkit`, beside `import onnx`", ours, peer, 1.3)
