"""Checking and changing whole models, beside onnx and onnx_ir, and what inference remembers."""

import gc
import time
import tracemalloc
from functools import partial

import onnx
import onnx_ir

import modelkit as mk
from benchmarks.building import dense_layers, with_helper, with_modelkit
from benchmarks.timing import row, seconds

timed = partial(seconds, clock=time.process_time, calls=3)


def our_edit(model):
    g = mk.Graph.from_model(model)
    for node in g.nodes("LeakyRelu")[::10]:
        node.attributes["alpha"] = 0.2
    return g.build()


def ir_edit(proto):
    model = onnx_ir.from_proto(proto)
    for node in [node for node in model.graph if node.op_type == "LeakyRelu"][::10]:
        node.attributes["alpha"] = onnx_ir.AttrFloat32("alpha", 0.2)
    return onnx_ir.to_proto(model)


def onnx_extract(proto):
    inferred = onnx.shape_inference.infer_shapes(proto)
    return onnx.utils.Extractor(inferred).extract_model(["x"], ["y499"])


WORK = {
    "`check`, beside onnx's full check": (
        mk.Model.check,
        partial(onnx.checker.check_model, full_check=True),
        1.5,
    ),
    "`infer_types`, beside onnx": (
        mk.Model.infer_types,
        partial(onnx.shape_inference.infer_shapes, data_prop=True),
        2,
    ),
    "Open, edit and build, beside onnx_ir": (our_edit, ir_edit, 0.5),
    "`extract`, beside onnx": (lambda model: model.extract("x", "y499"), onnx_extract, 1),
    "`with_opset`, beside onnx": (
        lambda model: model.with_opset(23),
        lambda proto: onnx.version_converter.convert_version(proto, 23),
        1,
    ),
}


def remembered_megabytes(step=5000, steps=4):
    """The memory in use after each `step` of models that share no type."""
    layers = dense_layers([4, 4])
    tracemalloc.start()
    for start in range(0, step * steps, step):
        for i in range(start, start + step):
            with_modelkit(layers, f"N{i}").check()
        gc.collect()
        yield start + step, tracemalloc.get_traced_memory()[0] / 1e6
    tracemalloc.stop()


def many_functions(count, callees):
    """Functions that each have a node to spare, and call the next `callees` of a tree."""
    imports = 'opset_import: ["" : 21, "local" : 1]'

    def calling(numbers):
        calls = [f"v{i + 1} = local.F{n}(v{i})" for i, n in enumerate(numbers)]
        return f"{' '.join(calls)} a = Neg(v{len(calls)}) b = Neg(a) y = Tanh(b)"

    text = f"<ir_version: 10, {imports}> g (float[N] v0) => (float[N] y)"
    text += f"{{ {calling([0] if callees else range(count))} }}"
    for i in range(count):
        body = calling(range(count)[i * callees + 1 :][:callees])
        text += f'<domain: "local", {imports}> F{i} (v0) => (y) {{ {body} }}'
    return mk.parse(text)


def functions_grow():
    rule = mk.Rule(lambda x: x.Neg().Neg(), lambda x: x)
    works = {"`simplify`": mk.simplify, "`rewrite`": partial(mk.rewrite, rules=rule)}
    print("\n| Time for each function, of | 100 | 400 | 1,600 |\n|---|--:|--:|--:|")
    for shape, callees in {"side by side": 0, "in a tree of calls": 2}.items():
        models = {count: many_functions(count, callees) for count in (100, 400, 1600)}
        for name, work in works.items():
            each = (timed(partial(work, m), rounds=1, calls=1)[0] / n for n, m in models.items())
            print(f"| {name}, {shape} |", *(f"{t * 1e3:.1f} ms |" for t in each), flush=True)


def main():
    proto = with_helper(dense_layers([16] * 1001))
    for name, (ours, peer, target) in WORK.items():
        # A model remembers its check, so each call gets a new one.
        row(name, *timed(lambda ours=ours: ours(mk.Model(proto)), partial(peer, proto)), target)
    functions_grow()
    print("\n| Different models built and checked | Memory |\n|--:|--:|")
    for count, size in remembered_megabytes():
        print(f"| {count:,} | {size:.1f} MB |", flush=True)
