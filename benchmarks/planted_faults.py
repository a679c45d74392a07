"""Plant faults at random, and count those that `verify` passes.

`python -m benchmarks.planted_faults COUNT MODEL...` plants COUNT faults in each model, one at a
time, and verifies it against the sound one on generated inputs.
"""

import sys
from collections import Counter

import numpy as np
from onnx import AttributeProto, TensorProto, numpy_helper

import modelkit as mk
from modelkit.protos.walk import used_names

FAMILIES = [
    ["Add", "Sub", "Mul", "Div"],
    ["Relu", "Tanh", "Sigmoid", "Erf", "Neg", "Abs", "Sqrt", "Identity"],
    ["Softmax", "LogSoftmax"],
    ["ReduceMean", "ReduceMax"],
    ["MaxPool", "AveragePool"],
    ["GlobalAveragePool", "GlobalMaxPool"],
    ["QLinearAdd", "QLinearMul"],
]


def change_attribute(graph, random):
    kinds = AttributeProto.FLOAT, AttributeProto.INT
    found = [(n, a) for n in graph.node for a in n.attribute if a.type in kinds and a.name != "to"]
    node, attribute = found[random.integers(len(found))]
    if attribute.type == AttributeProto.FLOAT:
        attribute.f = attribute.f * random.choice([1.1, 2, 1000]) or 0.5
    else:
        attribute.i = attribute.i - 1 if attribute.i else 1
    return node.output


def change_weight(graph, random):
    found = [t for t in graph.initializer if t.data_type != TensorProto.INT64 and all(t.dims)]
    tensor = found[random.integers(len(found))]
    weights = numpy_helper.to_array(tensor)
    wide = weights.astype(np.float64).reshape(-1)
    part = random.random(wide.size) < random.choice([0.02, 0.3, 1])
    part[random.integers(wide.size)] = True
    wide[part] += random.choice([0.03, 0.1, 0.3, 1]) * (np.abs(wide).max() or 1)
    changed = wide.reshape(weights.shape).astype(weights.dtype)
    tensor.CopyFrom(numpy_helper.from_array(changed, tensor.name))
    return [name for node in graph.node if tensor.name in used_names(node) for name in node.output]


def change_operator(graph, random):
    found = [(n, family) for n in graph.node for family in FAMILIES if n.op_type in family]
    node, family = found[random.integers(len(found))]
    node.op_type = str(random.choice([name for name in family if name != node.op_type]))
    return node.output


def change_in(ours, theirs):
    """The greater of the relative changes in length and in the largest element."""
    if ours.shape != theirs.shape or not np.isfinite(ours).all():
        return np.inf
    gap, sound = (x.astype(np.float64).reshape(-1) for x in (ours, theirs))
    gap -= sound
    norms = ((np.linalg.norm(gap, p), np.linalg.norm(sound, p)) for p in (2, np.inf))
    return max(a / b if a else 0 for a, b in norms) if gap.size else 0


def precision_of(model):
    types = {tensor.data_type for tensor in model.proto.graph.initializer}
    if types & {TensorProto.INT8, TensorProto.UINT8}:
        return "int8"
    return "float16" if TensorProto.FLOAT16 in types else "float32"


def tally(model, count, random):
    counts = Counter()
    feeds = mk.verify(model, model, trials=1).inputs
    sound = model.run(feeds)
    for _ in range(count):
        proto = model.proto
        try:
            plant = random.choice([change_attribute, change_weight, change_operator])
            places = plant(proto.graph, random)
            results = mk.Session(proto, max_trips=1000).run(list(sound), feeds)
        except (ValueError, mk.RunError):  # There is no such place, or the model does not run.
            continue
        counts["planted"] += 1
        if max(map(change_in, results, sound.values())) > 0.05:
            counts["over 5%"] += 1
            try:
                mk.verify(proto, model, inputs=feeds)
                counts["passed"] += 1
            except mk.VerificationError as error:
                found = error.report.divergence
                counts["located"] += bool(found and {found.value, found.outer_value} & set(places))
    return counts


if __name__ == "__main__":
    random, totals = np.random.default_rng(0), {}
    for model in map(mk.load, sys.argv[2:]):
        with np.errstate(all="ignore"):
            counts = tally(model, int(sys.argv[1]), random)
        totals.setdefault(precision_of(model), Counter()).update(counts)
    columns = "planted", "over 5%", "passed", "located"
    print(f"| Precision | {' | '.join(columns)} |\n|---|--:|--:|--:|--:|")
    for precision, counts in totals.items():
        print(f"| {precision} | {' | '.join(str(counts[column]) for column in columns)} |")
