"""What `Graph.build` does: write a graph as a model, and check it."""

from __future__ import annotations

import warnings

from onnx import ModelProto, shape_inference

from modelkit.builder.calls.bodies import Tracer
from modelkit.builder.conforming import conform, open_pools, round_down
from modelkit.builder.value import Value
from modelkit.errors import BuildCheckError, BuildTypeError, BuildValueError, did_you_mean
from modelkit.graph.draft import Draft
from modelkit.graph.to_model import write_model
from modelkit.infer.check import find_problems, onnx_objection
from modelkit.model import Model, located
from modelkit.ort.check import find_refusals
from modelkit.protos.metadata import checked_text
from modelkit.protos.origins import Origins
from modelkit.transform.branches import drop_impossible_branches


def finish(draft: Draft) -> tuple[ModelProto, Origins]:
    """The model, but for its header. The graph is left as it was, since more work may follow."""
    require_assumed_sizes(draft)
    with draft.journal.attempting():
        mark = draft.journal.mark()
        _tie_outputs(draft)
        nodes = list(draft.root.all_nodes())
        conform(draft, nodes)
        proto, origins = write_model(draft)
        # Models declare either size for such a pool, and onnx's own needs no change.
        if (pools := open_pools(draft, nodes)) and not _passes_strict_inference(proto):
            for pool in pools:
                round_down(draft, pool)
            proto, origins = write_model(draft)
        draft.journal.undo(mark)
    choices = [node for node in nodes if node.op_type == "If" and node.is_alive]
    new = (node for node in choices if not (draft.shell and node.is_settled))
    is_decided = any(slot.fact.values for node in new for slot in node.inputs if slot)
    if choices and (draft.is_retyped or (is_decided and not _passes_strict_inference(proto))):
        drop_impossible_branches(proto)
    return proto, origins


def write_header(
    proto: ModelProto,
    producer: str | None,
    producer_version: str | None,
    domain: str | None,
    model_version: int | None,
) -> None:
    """Set the fields that are not None."""
    if producer is not None and checked_text("producer", producer) != proto.producer_name:
        proto.producer_name = producer
        proto.ClearField("producer_version")  # It was the earlier producer's.
    if producer_version is not None:
        proto.producer_version = checked_text("producer_version", producer_version)
    if domain is not None:
        proto.domain = checked_text("domain", domain)
    if model_version is not None:
        if isinstance(model_version, bool) or not hasattr(model_version, "__index__"):
            raise BuildTypeError(f"model_version is an int, not {model_version!r}")
        if not -(2**63) <= model_version < 2**63:
            raise BuildValueError(f"model_version {model_version} does not fit in int64")
        proto.model_version = model_version


def check_built(draft: Draft, model: Model) -> None:
    # Each call and edit was checked as it was made, so onnx's quick check is enough.
    if draft.inherited or onnx_objection(model.bundle.proto):
        _refuse_new_problems(draft, model)
    if draft.target and (refusals := find_refusals(model.bundle)):
        raise BuildCheckError(located(model, refusals))


def _refuse_new_problems(draft: Draft, model: Model) -> None:
    """A node that came with the model may be one that its runtime knows, or tolerates."""
    inherited = tuple(message for _, message in draft.inherited)
    problems = find_problems(model.bundle)
    for problem in problems:
        is_in_node = problem.path[-2:-1] in (("node",), ("attribute",))
        if not is_in_node or not problem.message.endswith(inherited):
            raise BuildCheckError(located(model, problems))
    if problems:
        message = f"the model came with this, and still has it: {BuildCheckError(problems[:3])}"
        warnings.warn(message, stacklevel=4)


def _tie_outputs(draft: Draft) -> None:
    """Make the outputs wait for the guards, those that an edit has put in a body too."""
    bodies = [b for node in draft.root.all_nodes() for b in node.bodies] if draft.shell else []
    for block in (*bodies, draft.root):
        if block is draft.root or block.rest:
            Tracer(draft, Value).tie_outputs(block)


def require_assumed_sizes(draft: Draft) -> None:
    """A range for a size that no input has would never be checked."""
    for name in () if draft.shell else draft.assumed:
        if name not in draft.size_sources:
            hint = did_you_mean(name, draft.size_sources)
            raise BuildValueError(f"assume names {name!r}, which is a size of no input{hint}")


def _passes_strict_inference(proto: ModelProto) -> bool:
    try:
        shape_inference.infer_shapes(proto, strict_mode=True)
    except shape_inference.InferenceError:
        return False
    return True
