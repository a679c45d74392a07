"""Write docs/operators.md from the kernel registry: `python tools/operator_coverage.py`."""

from itertools import groupby
from pathlib import Path

import onnx

from modelkit.engine.registry import all_kernels, find_kernel
from modelkit.protos.functions import has_body
from modelkit.protos.schemas import NEWEST_OPSETS, find_operator, operator_history

PATH = Path(__file__).parents[1] / "docs" / "operators.md"

INTRODUCTION = """\
# Operator coverage

The operators that [the engine](engine.md) runs, with the opsets at which each was defined or
changed. An operator runs at every opset from its first version on, either on a kernel or through
the function body that its schema gives. `python tools/operator_coverage.py` writes this page from
the kernel registry, here for onnx {version}.
"""


def how(domain, name, version):
    if find_kernel(domain, name, version):
        return "kernel"
    return "function body" if has_body(find_operator(domain, name, version)) else "refused"


def row(domain, name, versions):
    runs = [(way, list(run)) for way, run in groupby(versions, lambda v: how(domain, name, v))]
    ways = ", ".join(way if len(runs) == 1 else f"{way} from {run[0]}" for way, run in runs)
    return f"| {name} | {', '.join(map(str, versions))} | {ways} |"


def page():
    operators = {
        key: sorted(kernel.since for kernel in kernels)
        for key, kernels in all_kernels().items()
        if key[0] not in NEWEST_OPSETS
    }
    operators |= {
        key: found for key, found in operator_history().items() if key[0] in NEWEST_OPSETS
    }
    lines = [INTRODUCTION.format(version=onnx.__version__)]
    for domain, keys in groupby(sorted(operators), lambda key: key[0]):
        lines += [
            f"## {domain or 'ai.onnx'}\n",
            "| Operator | Versions | Runs on |",
            "|---|---|---|",
        ]
        lines += [*(row(*key, operators[key]) for key in keys), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PATH.write_text(page())
