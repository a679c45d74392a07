"""Models of the `onnx_ir` package, which PyTorch's exporter returns. We never import it."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any, Protocol

from modelkit.protos.foreign import as_ir_model
from modelkit.protos.weights import Bundle, to_bundle
from modelkit.storage.files import failing_as
from modelkit.storage.load import with_external_data


class IrModel(Protocol):
    """An `onnx_ir.Model`, for annotations."""

    ir_version: int

    def graphs(self) -> Any: ...


def from_ir(model: Any) -> Bundle | None:
    """The bundle for an `onnx_ir.Model` or an `ONNXProgram`, or None for anything else."""
    if (model := as_ir_model(model)) is None:
        return None
    ir = sys.modules["onnx_ir"]
    graphs = [*model.graphs(), *model.functions.values()]
    tensors = [v.const_value for graph in model.graphs() for v in graph.initializers.values()]
    tensors += (a.value for graph in graphs for node in graph for a in node.attributes.values())
    folders = {Path(t.base_dir) for t in tensors if isinstance(t, ir.ExternalTensor) and t.base_dir}
    proto = ir.serde.serialize_model(model)
    if len(folders) != 1:  # Its data is then absent, as it is from a proto.
        return to_bundle(proto)
    with failing_as("cannot load the external data of the onnx_ir model"):
        return with_external_data(proto, folders.pop() / "model.onnx")
