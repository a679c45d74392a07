"""What may differ after a round trip through `to_python`."""

import onnx

import modelkit as mk
from modelkit.infer.facts import merge
from modelkit.protos.metadata import has_notes
from modelkit.protos.types import from_proto
from modelkit.protos.walk import bodies, given_names, rename_all
from tests.support.same_model import differences


def rebuilt(source):
    namespace = {}
    exec(source, namespace)
    return namespace["build"]()


def losses(original, again):
    """The differences, but for the names of inner values and for types that are more exact."""
    before, after = (_normal(mk.Model(model).proto) for model in (original, again))
    for old, new in zip(bodies(before), bodies(after), strict=False):
        declared = {value.name for value in old.value_info}
        infos = sorted((v for v in new.value_info if v.name in declared), key=lambda v: v.name)
        _refill(new.value_info, infos)
        for field in ("value_info", "input", "output")[: 3 if hasattr(old, "initializer") else 1]:
            for a, b in zip(getattr(old, field), getattr(new, field), strict=False):
                is_exacter = merge(from_proto(b.type), from_proto(a.type)) == from_proto(b.type)
                if is_exacter and from_proto(a.type) != from_proto(b.type):
                    b.type.CopyFrom(a.type)
    return differences(before, after)


def _normal(model):
    """Inner values are numbered, and what has no order is sorted."""
    graph = model.graph
    public = {*given_names(graph), *(value.name for value in graph.output)}
    _refill(model.functions, sorted(model.functions, key=lambda f: (f.domain, f.name, f.overload)))
    for body in bodies(model):
        for node in body.node:
            _refill(node.attribute, sorted(node.attribute, key=lambda a: a.name))
            while body is not graph and node.input and not node.input[-1]:
                node.input.pop()  # Such a gap is as good as nothing.
    for root in (graph, *model.functions):
        numbers = iter(range(10**9))
        kept = public if root is graph else ()
        rename_all(root, lambda name, n=numbers, k=kept: name if name in k else f"#{next(n)}", {})
    for body in bodies(model):
        stored = {tensor.name for tensor in getattr(body, "initializer", ())}  # They have types.
        infos = (value for value in body.value_info if value.name not in stored or has_notes(value))
        _refill(body.value_info, sorted(infos, key=lambda value: value.name))
        if isinstance(body, onnx.FunctionProto):
            _refill(body.opset_import, sorted(body.opset_import, key=lambda entry: entry.domain))
    return model


def _refill(field, items):
    copies = [type(item).FromString(item.SerializeToString()) for item in items]
    del field[:]
    field.extend(copies)
