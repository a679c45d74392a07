"""The engine beside onnxruntime, each with its default threads and optimizations."""

from functools import partial

import onnxruntime

import modelkit as mk
from benchmarks import models
from benchmarks.timing import in_new_processes, row, seconds

WARM = [
    ("light ResNet-50", models.resnet, 2.5),
    ("light ShuffleNet", models.shufflenet, 6),
    ("MiniLM, 128 tokens", models.minilm, 2.5),
    ("MiniLM int8, 128 tokens", models.minilm_int8, 4),
    ("Piper, 40 phonemes", models.piper, 4),
    ("a Loop of 10,000 trips over 4 elementwise nodes", models.loop, 3),
    ("the same with a MatMul among them", partial(models.loop, "MatMul(s, w)"), 3),
]
COLD = [("light ResNet-50", "resnet"), ("MiniLM", "minilm"), ("Piper", "piper")]


def main():
    onnxruntime.set_default_logger_severity(3)
    for label, make, target in WARM:
        model, feeds = make()
        theirs = model if isinstance(model, str) else model.SerializeToString()
        sessions = mk.Session(model), onnxruntime.InferenceSession(theirs)
        runs = [partial(session.run, None, feeds) for session in sessions]
        seconds(*runs, rounds=1, calls=2)
        row(f"Warm run of {label}", *seconds(*runs, calls=5), target)
    for label, name in COLD:
        setup = "import modelkit, onnxruntime; onnxruntime.set_default_logger_severity(3)\n"
        setup += f"from benchmarks.models import {name}; path, feeds = {name}()"
        kinds = "modelkit.Session", "onnxruntime.InferenceSession"
        times = in_new_processes(setup, *(f"{kind}(path).run(None, feeds)" for kind in kinds))
        row(f"Load and first run of {label}", *times, 1)
