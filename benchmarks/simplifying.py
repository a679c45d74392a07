"""`mk.simplify` beside onnxsim, onnxslim and onnxscript's optimizer: nodes, time and traps.

`python -m benchmarks.simplifying FILE ...` sums the nodes that are left of other models.
"""

import logging
import sys
import time
from functools import partial

import numpy as np
import onnx
import onnxruntime

import modelkit as mk
from benchmarks import models
from modelkit.protos.walk import all_nodes
from tests.support.rewriting import parse
from tests.support.simplifier_traps import TRAPS

HEADER = (
    "| Work | Before | modelkit | onnxsim | onnxslim | onnxscript | Target |\n|---"
    + "|--:" * 6
    + "|"
)


def simplifiers():
    """Each takes a proto and gives one."""
    import onnxscript.optimizer
    import onnxsim
    import onnxslim

    return [
        lambda proto: mk.simplify(proto).proto,
        lambda proto: onnxsim.simplify(proto)[0],
        onnxslim.slim,
        onnxscript.optimizer.optimize,
    ]


def nodes(proto):
    return sum(node.op_type != "Constant" for node in all_nodes(proto.graph))


def run(proto, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, feeds)


def agree(results, expected):
    return len(results) == len(expected) and all(
        a.shape == b.shape and np.allclose(a, b, 1e-4, 1e-4, equal_nan=True)
        for a, b in zip(results, expected, strict=True)
    )


def timed(simplify, path):
    """The result, and the CPU time. Some of the peers change what they are given."""
    proto = onnx.load(path)
    start = time.process_time()
    return simplify(proto), time.process_time() - start


def row(*cells):
    print(
        "| " + " | ".join(f"{c:,}" if isinstance(c, int) else c for c in cells) + " |", flush=True
    )


def published(name, path, feeds, target):
    # The second size has twice the batch, and fewer tokens.
    other = {k: np.tile(v[:, :17], (2, 1)) if v.ndim == 2 else v for k, v in feeds.items()}
    other |= {"input_lengths": np.array([17, 12])} if "input_lengths" in feeds else {}
    proto = onnx.load(path)
    ours, first_peer = simplifiers()[:2]
    results, times = map(list, zip(*(timed(each, path) for each in simplifiers()), strict=True))
    for _ in range(2):  # The two that the target compares get the best of three turns.
        times[:2] = map(min, times, (timed(ours, path)[1], timed(first_peer, path)[1]))
    is_right = all(agree(run(results[0], each), run(proto, each)) for each in (feeds, other))
    verdict = " (missed)" if nodes(results[0]) > target or not is_right else ""
    row(f"Nodes of {name}", nodes(proto), *map(nodes, results), f"{target:,}{verdict}")
    verdict = " (missed)" if times[0] > times[1] else ""
    row(f"Time on {name}", "", *(f"{each:.2f} s" for each in times), f"onnxsim's{verdict}")


def failed_traps(simplify, traps):
    def fails(proto, feeds):
        try:
            expected = run(proto, feeds)
            return not agree(run(simplify(proto), feeds), expected)
        except Exception:  # A crash, or a model that no longer loads or takes its inputs.
            return True

    return sum(fails(model.proto, feeds) for model, feeds in traps)


def nodes_left(simplify, path):
    try:
        return nodes(simplify(onnx.load(path)))
    except Exception:
        return nodes(onnx.load(path))


def main(paths=()):
    logging.disable()
    onnxruntime.set_default_logger_severity(4)
    if paths:
        counts = np.array([[nodes_left(each, path) for each in simplifiers()] for path in paths])
        before, best = sum(nodes(onnx.load(path)) for path in paths), counts[:, 1:].min(1).sum()
        row(f"Nodes of {len(paths)} files", before, *counts.sum(0).tolist(), f"below {best:,}")
        return
    traps = [(parse(text), feeds) for text, feeds in TRAPS.values()]
    failures = map(partial(failed_traps, traps=traps), simplifiers())
    row(f"Wrong results, of {len(traps)} traps", "", *failures, 0)
    published("MiniLM", *models.minilm(), 340)
    published("Piper", *models.piper(), 2400)


if __name__ == "__main__":
    print(HEADER)
    main(sys.argv[1:])
