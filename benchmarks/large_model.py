"""Build, check, save twice, reload and run a model that is over protobuf's limit of 2 GB.

    python benchmarks/large_model.py [--gigabytes 2.7] [--folder DIR]

The work is done in a child process, whose peak resident memory (mapped pages included) is compared
with the size of the weights. Another child then runs the file with onnxruntime. It needs free disk
space of twice the weights, and a POSIX system.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np

WIDTH = 4096
LAYER_BYTES = 4 * WIDTH * WIDTH
MOST_MEMORY = 1.3
X = np.linspace(-1, 1, WIDTH, dtype=np.float32)[None]


@contextmanager
def timed(label):
    start = time.perf_counter()
    yield
    print(f"{label:<28}{time.perf_counter() - start:6.1f} s", flush=True)


def build(layers):
    """The model, and the result that NumPy gives for `X`."""
    import modelkit as mk

    random, expected = np.random.default_rng(0), X
    g = mk.Graph("large")
    h = g.input("x", mk.float32["N", WIDTH])
    for _ in range(layers):
        weight = random.random((WIDTH, WIDTH), np.float32)
        weight -= 0.5
        weight *= 5 / WIDTH**0.5
        h, expected = (h @ weight).Tanh(), np.tanh(expected @ weight)
    return g.output("y", h).build(), expected


def with_modelkit(folder, layers):
    import modelkit as mk

    path = folder / "large.onnx"
    with timed("make weights and build"):
        model, expected = build(layers)
    np.save(folder / "expected.npy", expected)
    with timed("check"):
        model.check()
    for label in ("save", "save again"):
        with timed(label):
            model.save(path, external_data=True if layers * LAYER_BYTES < 2**31 else None)
    assert sorted(file.name for file in folder.glob("*large*")) == [path.name, f"{path.name}.data"]
    assert Path(f"{path}.data").stat().st_size == layers * LAYER_BYTES
    del model
    with timed("load"):
        model = mk.load(path)
    with timed("infer, transform and print"):
        model = model.infer_types().rename({"y": "z"}).with_dims(N=1).with_opset(17)
        assert "Tanh" in str(model)
    with timed("run"):
        np.testing.assert_allclose(model.run({"x": X})["z"], expected, atol=1e-3)


def with_onnxruntime(folder, _):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_prepacking", "1")  # It would copy them all.
    with timed("onnxruntime: load and run"):
        [y] = onnxruntime.InferenceSession(folder / "large.onnx", options).run(None, {"x": X})
    np.testing.assert_allclose(y, np.load(folder / "expected.npy"), atol=1e-3)


STAGES = {"modelkit": with_modelkit, "onnxruntime": with_onnxruntime}


def peak_memory(stage, folder, gigabytes):
    """Run a stage in a child process, and return its peak resident bytes."""
    options = ["--stage", stage, "--folder", folder, "--gigabytes", str(gigabytes)]
    child = subprocess.Popen([sys.executable, __file__, *options])
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        sys.exit(f"the {stage} stage failed")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--gigabytes", type=float, default=2.7, help="the size of the weights")
    parser.add_argument("--folder", type=Path, help="where to make the temporary folder")
    parser.add_argument("--stage", choices=STAGES, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    layers = int(np.ceil(arguments.gigabytes * 1e9 / LAYER_BYTES))
    if arguments.stage:
        STAGES[arguments.stage](arguments.folder, layers)
        return
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        peak, _ = (peak_memory(stage, folder, arguments.gigabytes) for stage in STAGES)
    weights = layers * LAYER_BYTES
    print(f"weights {weights / 1e9:.2f} GB, peak {peak / 1e9:.2f} GB: {peak / weights:.2f} times")
    if peak > MOST_MEMORY * weights:
        sys.exit(f"that is more than {MOST_MEMORY} times")


if __name__ == "__main__":
    main()
