"""Run a driver over a whole model: open it, rewrite its graph and functions, and build it."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import TypeVar

from modelkit.graph.draft import Draft
from modelkit.graph.inference import infer_until
from modelkit.graph.write import needed
from modelkit.model import Model, open_graph
from modelkit.passes.rules.driver import Driver
from modelkit.passes.rules.functions import rewrite_functions
from modelkit.protos.walk import all_nodes

_D = TypeVar("_D", bound=Driver)


def rewritten(model: Model, make_driver: Callable[[Draft], _D]) -> tuple[Model, list[_D]]:
    """The new model, with the driver of its main graph and that of each function that changed."""
    proto = model.bundle.proto
    is_trained = "ai.onnx.preview.training" in model.opsets and any(
        node.op_type == "Gradient" for node in all_nodes(proto)
    )
    if proto.training_info or is_trained:
        warnings.warn(
            "the model is left as it is: its training names inner values, and changes weights",
            stacklevel=3,
        )
        return model, []
    draft = open_graph(model)
    draft.allows_for_empty = draft.edits.is_edited = draft.edits.is_pass = True
    infer_until(draft)
    main = make_driver(draft)
    main.run()
    drivers = [main, *rewrite_functions(draft, make_driver)]
    if draft.lists_weights:
        _list_initializers(draft)
    main.graph._original = model
    return main.graph.build(), drivers


def _list_initializers(draft: Draft) -> None:
    """Before IR version 4, the inputs list the initializers. In a later one they are defaults."""
    root = draft.root
    used = needed([*(output.slot for output in root.outputs), *root.kept.values()])[1]
    stored = {slot for slot in used if slot.tensor is not None and slot.block is root}
    for slot in [slot for slot in root.inputs if slot.tensor is not None and slot not in stored]:
        del root.inputs[slot]
    for slot in sorted(stored - root.inputs.keys(), key=lambda slot: slot.serial):
        draft.add_input(slot)
