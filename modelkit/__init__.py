"""Author ONNX models in Python: a fluent builder, lossless text, and an engine to check them."""

import importlib as _importlib
import typing as _typing

from modelkit import text
from modelkit.errors import (
    BuildError,
    CheckError,
    ModelkitError,
    ParseError,
    RunError,
    StorageError,
    VerificationError,
)
from modelkit.errors import did_you_mean as _did_you_mean
from modelkit.model import Model, Session, load, parse
from modelkit.protos.containers import mapping, optional, sequence, to_value
from modelkit.protos.nodes import attribute, node, value_info
from modelkit.protos.tensors import sparse_tensor, tensor
from modelkit.protos.types import SCALAR_TYPES as _SCALAR_TYPES
from modelkit.protos.types import (
    MapType,
    OpaqueType,
    OptionalType,
    SequenceType,
    SparseType,
    TensorType,
    Type,
    map_of,
    optional_of,
    sequence_of,
    sparse_of,
)
from modelkit.protos.versions import min_ir_version

# These packages load on first use, so that a program which only runs a model starts quickly.
_LAZY = {
    "cond": "modelkit.builder.control",
    "loop": "modelkit.builder.control",
    "scan": "modelkit.builder.control",
    "subgraph": "modelkit.builder.calls.bodies",
    "while_loop": "modelkit.builder.control",
    "function": "modelkit.builder.functions",
    "Graph": "modelkit.builder.graph",
    "infer_node": "modelkit.builder.operators",
    "inline": "modelkit.builder.inline",
    "NodeView": "modelkit.builder.node_view",
    "op": "modelkit.builder.operators",
    "script": "modelkit.tracing.entry",
    "implements": "modelkit.tracing.entry",
    "trace": "modelkit.tracing.trace",
    "Value": "modelkit.builder.value",
    "diff": "modelkit.export.diff",
    "draw": "modelkit.export.draw",
    "to_python": "modelkit.export.python",
    "Onnxruntime": "modelkit.verification.peers",
    "shrink": "modelkit.verification.submodels",
    "rewrite": "modelkit.passes.rules.rules",
    "Rule": "modelkit.passes.rules.rules",
    "simplify": "modelkit.passes.simplify.simplify",
    "with_batch": "modelkit.passes.batch.convert",
    "with_precision": "modelkit.passes.precision.convert",
    "verify": "modelkit.verification.verify",
    "verify_trace": "modelkit.verification.tracing",
}

if _typing.TYPE_CHECKING:
    from modelkit import xp
    from modelkit.builder.calls.bodies import subgraph
    from modelkit.builder.control import cond, loop, scan, while_loop
    from modelkit.builder.functions import function
    from modelkit.builder.graph import Graph
    from modelkit.builder.inline import inline
    from modelkit.builder.node_view import NodeView
    from modelkit.builder.operators import infer_node, op
    from modelkit.builder.value import Value
    from modelkit.export.diff import diff
    from modelkit.export.draw import draw
    from modelkit.export.python import to_python
    from modelkit.passes.batch.convert import with_batch
    from modelkit.passes.precision.convert import with_precision
    from modelkit.passes.rules.rules import Rule, rewrite
    from modelkit.passes.simplify.simplify import simplify
    from modelkit.tracing.entry import implements, script
    from modelkit.tracing.trace import trace
    from modelkit.verification.peers import Onnxruntime
    from modelkit.verification.submodels import shrink
    from modelkit.verification.tracing import verify_trace
    from modelkit.verification.verify import verify

    float32: TensorType
    uint8: TensorType
    int8: TensorType
    uint16: TensorType
    int16: TensorType
    int32: TensorType
    int64: TensorType
    string: TensorType
    bool_: TensorType
    float16: TensorType
    float64: TensorType
    uint32: TensorType
    uint64: TensorType
    complex64: TensorType
    complex128: TensorType
    bfloat16: TensorType
    float8_e4m3fn: TensorType
    float8_e4m3fnuz: TensorType
    float8_e5m2: TensorType
    float8_e5m2fnuz: TensorType
    uint4: TensorType
    int4: TensorType
    float4_e2m1fn: TensorType
    float8_e8m0fnu: TensorType
    uint2: TensorType
    int2: TensorType
    float6_e2m3fn: TensorType
    float6_e3m2fn: TensorType
else:

    def __getattr__(name: str) -> object:
        if name in ("backend", "xp"):
            return _importlib.import_module(f"modelkit.{name}")
        if name == "makeExtension":  # What Python-Markdown asks of the module that a site names.
            return _importlib.import_module("modelkit.markdown").ModelkitExtension
        if name not in _LAZY:
            raise AttributeError(f"modelkit has no {name!r}{_did_you_mean(name, __all__)}")
        globals()[name] = getattr(_importlib.import_module(_LAZY[name]), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted(__all__)


__all__ = [
    "BuildError",
    "CheckError",
    "Graph",
    "MapType",
    "Model",
    "ModelkitError",
    "NodeView",
    "Onnxruntime",
    "OpaqueType",
    "OptionalType",
    "ParseError",
    "Rule",
    "RunError",
    "SequenceType",
    "Session",
    "SparseType",
    "StorageError",
    "TensorType",
    "Type",
    "Value",
    "VerificationError",
    "attribute",
    "cond",
    "diff",
    "draw",
    "function",
    "implements",
    "infer_node",
    "inline",
    "load",
    "loop",
    "map_of",
    "mapping",
    "min_ir_version",
    "node",
    "op",
    "optional",
    "optional_of",
    "parse",
    "rewrite",
    "scan",
    "script",
    "sequence",
    "sequence_of",
    "shrink",
    "simplify",
    "sparse_of",
    "sparse_tensor",
    "subgraph",
    "tensor",
    "text",
    "to_python",
    "to_value",
    "trace",
    "value_info",
    "verify",
    "verify_trace",
    "while_loop",
    "with_batch",
    "with_precision",
    "xp",
]

# The element types are those of the installed onnx.
globals().update(_SCALAR_TYPES)
__all__.extend(_SCALAR_TYPES)
