"""Each family of operators beside onnxruntime, in CPU time with one thread on each side.

`python -m benchmarks.operators WORD ...` times the rows whose label or family holds a word.
"""

import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from onnx import ValueInfoProto, helper, numpy_helper

import modelkit as mk
from benchmarks.operator_cases import FAMILIES, Weight
from benchmarks.timing import row

TARGET = 10
OPSETS = {"": 23, "ai.onnx.ml": 3, "com.microsoft": 1}


def sessions(op_type, inputs, attributes):
    """Ours and theirs, each as a function that runs the node."""
    feeds, weights, names = {}, [], []
    for position, value in enumerate(inputs):
        names.append("" if value is None else f"x{position}")
        if isinstance(value, np.ndarray):
            feeds[names[-1]] = value
        elif value is not None:
            array = np.asarray(value.array if isinstance(value, Weight) else value)
            array = array.astype(np.float32) if array.dtype == np.float64 else array
            weights.append(numpy_helper.from_array(array, names[-1]))
    domain, _, name = op_type.rpartition(".")
    outputs = [f"y{i}" for i in range(attributes.pop("outputs", 1))]
    opsets = OPSETS | {"": attributes.pop("opset", OPSETS[""])}
    graph = helper.make_graph(
        [helper.make_node(name, names, outputs, domain=domain, **attributes)],
        name,
        [
            helper.make_tensor_value_info(key, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for key, x in feeds.items()
        ],
        [ValueInfoProto(name=output) for output in outputs],
        weights,
    )
    imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
    model = helper.make_model(graph, opset_imports=imports, ir_version=11)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    both = mk.Session(model), onnxruntime.InferenceSession(model.SerializeToString(), options)
    return [partial(session.run, None, feeds) for session in both]


def least_seconds(*works, rounds=5):
    """The least CPU time of each work, after a first run."""
    times = [[] for _ in works]
    for work, own in zip(works, times, strict=True):
        for _ in range(1 + rounds):
            start = time.process_time()
            work()
            own.append(time.process_time() - start)
    return [min(own[1:]) for own in times]


def measure(words):
    for family, cases in FAMILIES.items():
        for label, (op_type, inputs, attributes) in cases().items():
            if any(word in label or word in family for word in words or [""]):
                target = attributes.pop("target", TARGET)
                row(
                    f"{family}: {label}",
                    *least_seconds(*sessions(op_type, inputs, attributes)),
                    target,
                )


def main():
    """BLAS reads its number of threads when NumPy loads, so this takes a new process."""
    one_thread = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-m", __name__]
    subprocess.run(command, env=one_thread, cwd=Path(__file__).parent.parent, check=True)


if __name__ == "__main__":
    measure(sys.argv[1:])
