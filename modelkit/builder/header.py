"""The parts of a model that follow from its nodes: functions, opset imports and IR version."""

from __future__ import annotations

from collections.abc import Iterable

import onnx
from onnx import FunctionProto, ModelProto

from modelkit.builder.draft import Draft
from modelkit.builder.emit import Emitter
from modelkit.errors import BuildValueError
from modelkit.protos.functions import FunctionKey, callee_key, function_key
from modelkit.protos.schemas import opsets_of
from modelkit.protos.versions import required_ir_version
from modelkit.protos.walk import all_nodes


def write_imports(model: ModelProto, draft: Draft, emitter: Emitter) -> None:
    """Add the functions and domains that the nodes use, and that the model does not have yet."""
    present = set(map(function_key, model.functions))
    called = emitter.called_functions(draft.functions)
    opsets = draft.domains.imports(key[:2] for key in emitter.calls)

    def import_into(target: ModelProto | FunctionProto, calls: Iterable[FunctionKey]) -> None:
        for domain in sorted({key[0] for key in calls} - {*opsets_of(target.opset_import)}):
            target.opset_import.add(domain=domain, version=opsets[domain])

    for function in called:
        if function_key(function) not in present:
            model.functions.append(function)
            import_into(model.functions[-1], map(callee_key, all_nodes(function)))
    import_into(model, emitter.calls)
    if not model.opset_import:
        model.opset_import.add(domain="", version=draft.opset)


def write_ir_version(model: ModelProto, asked: int | None, needed_when_loaded: int) -> None:
    """Set the lowest IR version. A loaded model keeps its own unless an edit needs more."""
    needed, feature = required_ir_version(model)
    if asked is None:
        if needed > needed_when_loaded:
            model.ir_version = max(needed, model.ir_version)
    elif not isinstance(asked, int) or asked > onnx.IR_VERSION:
        raise BuildValueError(
            f"onnx {onnx.__version__} knows IR versions up to {onnx.IR_VERSION}, not {asked!r}"
        )
    elif asked < needed:
        raise BuildValueError(f"ir_version={asked} is too low: {feature} needs IR version {needed}")
    else:
        model.ir_version = asked
