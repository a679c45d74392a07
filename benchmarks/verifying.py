"""The cost of a profile, beside one plain verification."""

import modelkit as mk
from benchmarks import models
from benchmarks.timing import row, seconds


def main():
    for label, make in (("MiniLM", models.minilm), ("light ResNet-50", models.resnet)):
        path, feeds = make()
        model = mk.load(path)
        renamed = model.rename({n.output[0]: f"v{i}" for i, n in enumerate(model.proto.graph.node)})
        for name, peer in (("onnxruntime", "onnxruntime"), ("a renamed copy", renamed)):
            reports = []

            def plain(model=model, peer=peer, feeds=feeds, reports=reports):
                reports.append(mk.verify(model, peer, inputs=feeds))

            def profile(reports=reports):
                return reports.pop().profile

            times = seconds(plain, profile, rounds=3)
            row(f"Profile of {label} against {name}", *reversed(times), 10)
