"""Write docs/operators.md from the kernel registry: `python tools/operator_coverage.py`."""

from itertools import groupby
from pathlib import Path

import onnx

from modelkit.engine.registry import find_kernel
from modelkit.ops.contrib import MICROSOFT, contrib_names, find_contrib
from modelkit.ops.schemas import find_operator, has_body, operator_history
from modelkit.protos.versions import NEWEST_OPSETS

PATH = Path(__file__).parents[1] / "docs" / "operators.md"

INTRODUCTION = """\
# Operator coverage

The operators that [the engine](engine.md) runs, with the opsets at which each was defined or
changed. An operator runs at every opset from its first version on, either on a kernel or through
the function body that its schema gives. `python tools/operator_coverage.py` writes this page from
the kernel registry, here for onnx {version}.
"""

CONTRIB = """\
## onnxruntime's operators

These are what onnxruntime's optimizer and quantizer, and the builders of language models, write.
They are in the domain `com.microsoft` unless marked. They run on kernels, `check` and `infer_types`
know their types, and `op.custom` writes them. The signatures are those of onnxruntime 1.32. What
is in brackets may be left out.

The engine refuses these, by name: a past that shares its buffer with the present in Attention,
QAttention and MultiHeadAttention; `do_rotary` in Attention and QAttention; a quantized or sliding
cache in GroupQueryAttention; `scale` and `is_packed_batching` in RotaryEmbedding; and prepacked
weights in MatMulNBits.
"""


def how(domain, name, version):
    if find_kernel(domain, name, version):
        return "kernel"
    return "function body" if has_body(find_operator(domain, name, version)) else "refused"


def row(domain, name, versions):
    runs = [(way, list(run)) for way, run in groupby(versions, lambda v: how(domain, name, v))]
    ways = ", ".join(way if len(runs) == 1 else f"{way} from {run[0]}" for way, run in runs)
    return f"| {name} | {', '.join(map(str, versions))} | {ways} |"


def contrib_row(domain, name):
    operator = find_contrib(domain, name, 1)
    opsets = [v for v in range(1, NEWEST_OPSETS[""] + 1) if find_contrib(domain, name, v)]
    until = "" if opsets[-1] == NEWEST_OPSETS[""] else f", to opset {opsets[-1]}"
    label = name if domain else f"{name} (default domain{until})"
    inputs, outputs = (
        ", ".join(f"[{p.name}]" if p.optional else p.name for p in side)
        for side in (operator.inputs, operator.outputs)
    )
    specs = sorted(operator.attributes.items())
    attributes = ", ".join(key if spec.required else f"[{key}]" for key, spec in specs)
    return f"| {label} | {inputs} | {outputs} | {attributes} |"


def page():
    operators = {key: found for key, found in operator_history().items() if key[0] in NEWEST_OPSETS}
    lines = [INTRODUCTION.format(version=onnx.__version__)]
    for domain, keys in groupby(sorted(operators), lambda key: key[0]):
        lines += [
            f"## {domain or 'ai.onnx'}\n",
            "| Operator | Versions | Runs on |",
            "|---|---|---|",
        ]
        lines += [*(row(*key, operators[key]) for key in keys), ""]
    lines += [CONTRIB, "| Operator | Inputs | Outputs | Attributes |", "|---|---|---|---|"]
    lines += [contrib_row(d, name) for d in ("", MICROSOFT) for name in contrib_names(d)]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PATH.write_text(page())
