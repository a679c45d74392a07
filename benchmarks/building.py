"""Building and checking, beside onnx.helper with one full check, and spox."""

import itertools
import runpy
import time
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
from benchmarks import timing
from benchmarks.timing import in_new_processes, row

LAYERS = 1000

seconds = partial(timing.seconds, clock=time.process_time)  # Each side has one thread.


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
    for label, layers in (("2 weights", tied), ("2,000 weights", own)):
        ours, work = partial(with_modelkit, layers), f"3,000 nodes and {label}, beside"
        row(f"{work} onnx.helper", *seconds(ours, partial(with_helper, layers), calls=3), 0.5)
        row(f"{work} spox", *seconds(ours, partial(with_spox, layers), rounds=3), 0.1)

    # No two layers are alike, and a new name for the batch defeats the cache between calls.
    widths = [width for i in range(LAYERS // 2) for width in (i + 5, 1 + i % 4)]
    different, names = dense_layers([*widths, 3]), (f"N{i}" for i in itertools.count())
    times = seconds(lambda: with_modelkit(different, next(names)), partial(with_helper, different))
    row("3,000 nodes of differing shapes, beside onnx.helper", *times)

    example = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "minilm.py"))
    weights = load_file(hf_hub_download(example["REPOSITORY"], "model.safetensors"))
    build = partial(example["build"], weights)
    check = partial(onnx.checker.check_model, build().proto, full_check=True)
    row("The MiniLM example, beside one full check of its result", *seconds(build, check))

    imports = "import modelkit", "from modelkit import Graph", "import onnx"
    package, builder, peer = in_new_processes("", *imports)
    row("`import modelkit`, beside `import onnx`", package, peer, 1.3)
    row("The same with the builder, which loads on first use", builder, peer)
