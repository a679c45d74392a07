"""The engine beside onnxruntime, each with its default threads and optimizations."""

import onnxruntime

import modelkit as mk
from benchmarks import models
from benchmarks.timing import in_new_process, row, seconds

WARM = [
    ("light ResNet-50", models.resnet, 2.5),
    ("light ShuffleNet", models.shufflenet, 6),
    ("MiniLM, 128 tokens", models.minilm, 2.5),
    ("MiniLM int8, 128 tokens", models.minilm_int8, 4),
    ("Piper, 40 phonemes", models.piper, 4),
    ("a Loop of 10,000 trips over 4 nodes", models.loop, 3),
]
COLD = [("light ResNet-50", "resnet"), ("MiniLM", "minilm"), ("Piper", "piper")]


def warm(session, feeds):
    for _ in range(3):
        session.run(None, feeds)
    return seconds(lambda: session.run(None, feeds), 15)


def main():
    onnxruntime.set_default_logger_severity(3)
    for label, make, target in WARM:
        model, feeds = make()
        theirs = model if isinstance(model, str) else model.SerializeToString()
        peer = warm(onnxruntime.InferenceSession(theirs), feeds)
        row(f"Warm run of {label}", warm(mk.Session(model), feeds), peer, target)
    for label, name in COLD:
        setup = "import modelkit, onnxruntime; onnxruntime.set_default_logger_severity(3)\n"
        setup += f"from benchmarks.models import {name}; path, feeds = {name}()"
        ours, peer = (
            in_new_process(setup, f"{session}(path).run(None, feeds)")
            for session in ("modelkit.Session", "onnxruntime.InferenceSession")
        )
        row(f"Load and first run of {label}", ours, peer, 1)
