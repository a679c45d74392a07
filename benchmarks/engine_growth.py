"""How CPU time, mostly the engine's, grows when one size of a model or its input grows tenfold."""

import time

import numpy as np

import modelkit as mk

HEADER = "| Work | Larger size | Time | Growth |\n|---|--:|--:|--:|"
TARGET = 15
X = np.ones(4, np.float32)


def run(text, **feeds):
    imports = '<ir_version: 10, opset_import: ["" : 21, "my" : 1, "com.microsoft" : 1]>'
    model = mk.parse(imports + text)
    return lambda: mk.Session(model).run(None, feeds)


def collecting(step):
    text = f"""g (float[4] x, int64 n) => (items) {{
        none = SequenceEmpty()
        items = Loop(n, "", none) <body = b (i, go, s) => (go, t) {{ {step} }}>
    }}"""
    return lambda n: run(text, x=X, n=n)


def repeated(line, n, between="\n"):
    return between.join(line.format(i=i, next=i + 1) for i in range(n))


def sequence_chain(n):
    nodes = repeated("s{next} = SequenceInsert(s{i}, c)", n)
    return run(f"g () => (s{n}) <float c = {{1}}> {{ s0 = SequenceEmpty() {nodes} }}")


def wide(n):
    inputs, outputs = repeated("float[4] x{i}", n, ","), repeated("y{i}", n, ",")
    nodes = repeated("y{i} = Neg(x{i})", n)
    return run(f"g ({inputs}) => ({outputs}) {{ {nodes} }}", **{f"x{i}": X for i in range(n)})


def functions(n):
    body = "q = LogSoftmax(p)"
    definitions = repeated(f'<domain: "my"> F{{i}} (p) => (q) {{{{ {body} }}}}', n)
    calls = repeated("v{next} = my.F{i}(v{i})", n)
    return run(f"g (float[4] v0) => (v{n}) {{ {calls} }} {definitions}", v0=X)


def branches(n):
    branch = "t () => (r) {{ r = Neg(v{i}) }}"
    nodes = repeated(f"v{{next}} = If(c) <then_branch = {branch}, else_branch = {branch}>", n)
    return run(f"g (float[4] v0, bool c) => (v{n}) {{ {nodes} }}", v0=X, c=True)


def tokenizer(n):
    attributes = 'mark = 0, mincharnum = 2, pad_value = "", tokenexp = "[a-z]+@|é"'
    node = f"y = com.microsoft.Tokenizer<{attributes}>(x)"
    return run(f"g (string[1] x) => (y) {{ {node} }}", x=["é" * n + "a" * n])


def long_name(n):
    model = mk.parse("g (float x) => (float y) { y = Neg(x) }").rename({"x": "a_" * n})
    return lambda: mk.to_python(model)


APPEND = "t () => (u) { u = SequenceInsert(s, x) }"
WORK = {
    "iterations of a Loop of SequenceInsert": (collecting("t = SequenceInsert(s, x)"), 5000),
    "the same inside an If": (
        collecting(f"t = If(go) <then_branch = {APPEND}, else_branch = {APPEND}>"),
        3000,
    ),
    "the same, reading an item": (
        collecting("u = SequenceInsert(s, x)  y = SequenceAt(u, i)  t = SequenceInsert(u, y)"),
        3000,
    ),
    "SequenceInsert nodes on constants": (sequence_chain, 500),
    "inputs and outputs": (wide, 500),
    "local functions": (functions, 200),
    "If nodes": (branches, 200),
    "characters for Tokenizer": (tokenizer, 3000),
    "words in a name, for to_python": (long_name, 20_000),
}


def least_seconds(work):
    times = []
    for _ in range(3):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def main():
    for label, (prepare, size) in WORK.items():
        small, large = (least_seconds(prepare(n)) for n in (size, 10 * size))
        verdict = " (missed)" if large / small > TARGET else ""
        print(
            f"| {label} | {10 * size:,} | {large:.2f} s | {large / small:.1f}{verdict} |",
            flush=True,
        )
