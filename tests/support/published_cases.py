"""The models of onnx's node cases with their data, however the installed onnx ships them."""

from pathlib import Path

import numpy as np
import onnx

import modelkit as mk
from tests.support.node_cases import node_cases

_PROTOS = {"sequence_type": onnx.SequenceProto, "optional_type": onnx.OptionalProto}


def each_case():
    """Yields the name, the model and its feeds."""
    for name, case in node_cases().items():
        model = case.model or onnx.load(Path(case.model_dir, "model.onnx"))
        if case.data_sets:
            inputs = map(_plain, case.data_sets[0][0])
        else:
            folder = Path(case.model_dir, "test_data_set_0")
            inputs = [_read(folder / f"input_{i}.pb", v) for i, v in enumerate(model.graph.input)]
        yield name, model, dict(zip([v.name for v in model.graph.input], inputs, strict=False))


def _plain(value):
    if isinstance(value, onnx.TensorProto):
        return mk.to_value(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def _read(path, info):
    proto = _PROTOS.get(info.type.WhichOneof("value"), onnx.TensorProto)
    return mk.to_value(proto.FromString(path.read_bytes()))
