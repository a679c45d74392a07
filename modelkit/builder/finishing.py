"""What `Graph.build` does: write a graph as a model, and check it."""

from __future__ import annotations

import warnings
from copy import copy

from onnx import ModelProto, shape_inference

from modelkit.builder.calls.bodies import Tracer
from modelkit.builder.conforming import NEEDS_CARE, conform, open_pools, round_down
from modelkit.builder.value import Value
from modelkit.errors import BuildCheckError, BuildTypeError, BuildValueError, did_you_mean
from modelkit.graph.draft import Draft
from modelkit.graph.inference import infer_until
from modelkit.graph.inlining import drop_impossible_branches
from modelkit.graph.to_model import Written
from modelkit.infer.check import find_problems, onnx_objection
from modelkit.model import Model, located
from modelkit.ort.check import find_refusals
from modelkit.protos.metadata import checked_text
from modelkit.protos.weights import Bundle


def finish(draft: Draft) -> Written:
    """The model, but for its header. The graph is left as it was, since more work may follow."""
    require_assumed_sizes(draft)
    infer_until(draft)
    with draft.journal.trying():
        edits, draft.edits = draft.edits, copy(draft.edits)
        draft.journal.on_undo(setattr, draft, "edits", edits)
        _tie_outputs(draft)
        nodes = [
            n
            for b in draft.root.all_blocks()
            for n in b.nodes
            if n.op_type in NEEDS_CARE and n.is_alive
        ]
        conform(draft, nodes)
        if draft.edits.is_retyped:
            drop_impossible_branches(draft)
        written = Written(draft)
        if pools := open_pools(draft, nodes):
            draft.needs_checker = True
        choices = (n for n in nodes if n.op_type == "If" and not (draft.opened and n.is_settled))
        is_decided = any(slot.fact.values for node in choices for slot in node.inputs if slot)
        # Models declare either size for such a pool, and onnx's own needs no change.
        if (pools or is_decided) and not _passes_strict_inference(written.proto):
            for pool in pools:
                round_down(draft, pool)
            drop_impossible_branches(draft)
            written = Written(draft)
    return written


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
    """Each call and edit was checked as it was made, which leaves what came in as protos."""
    is_suspect = draft.opened or draft.needs_checker or draft.functions
    if draft.edits.inherited or (is_suspect and onnx_objection(model.bundle.proto)):
        _refuse_new_problems(draft, model)
    if draft.target and (refusals := find_refusals(model.bundle)):
        raise BuildCheckError(located(model, refusals))


def _refuse_new_problems(draft: Draft, model: Model) -> None:
    """What came with the model may be something that its runtime knows, or tolerates."""
    if problems := find_problems(model.bundle):
        if not (
            draft.opened and find_problems(Bundle(draft.opened.model, draft.constants.weights))
        ):
            raise BuildCheckError(located(model, problems))
        message = f"the model came with this, and still has it: {BuildCheckError(problems[:3])}"
        warnings.warn(message, stacklevel=4)


def _tie_outputs(draft: Draft) -> None:
    """Make the outputs wait for the guards, those that an edit has put in a body too."""
    for block in reversed(draft.root.all_blocks() if draft.opened else [draft.root]):
        if block.token and (block is draft.root or block.rest):
            Tracer(draft, Value).tie_outputs(block)


def require_assumed_sizes(draft: Draft) -> None:
    """A range for a size that no input has would never be checked."""
    for name in draft.assumed:
        if name not in draft.size_sources and not draft.opened:
            hint = did_you_mean(name, draft.size_sources)
            raise BuildValueError(f"assume names {name!r}, which is a size of no input{hint}")


def _passes_strict_inference(proto: ModelProto) -> bool:
    try:
        shape_inference.infer_shapes(proto, strict_mode=True)
    except shape_inference.InferenceError:
        return False
    return True
