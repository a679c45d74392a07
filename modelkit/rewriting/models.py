"""Run a driver over a whole model: open it, rewrite its graph and functions, and build it."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import TypeVar

from modelkit.builder.graph import Graph
from modelkit.graph.draft import Draft
from modelkit.graph.read import read_model
from modelkit.graph.to_model import write_model
from modelkit.graph.write import needed
from modelkit.infer.graph import model_flow
from modelkit.model import Model, changed, origins_of
from modelkit.protos.walk import all_nodes
from modelkit.rewriting.driver import Driver
from modelkit.rewriting.functions import rewrite_functions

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
    draft = read_model(model.bundle, origins_of(model).table)
    if draft.inherited:
        with warnings.catch_warnings(action="ignore"):  # The result warns of what is left.
            Graph.over(draft).build()  # Raises what is wrong, in terms of the model as it came.
    main = make_driver(draft)
    main.run()
    drivers = [main, *rewrite_functions(draft, make_driver)]
    if 0 < proto.ir_version < 4:
        _list_initializers(draft)
    if draft.inherited:
        _inherit_again(draft)
    built = main.graph.build()
    return changed(model, built.bundle, origins_of(built)), drivers


def _inherit_again(draft: Draft) -> None:
    """A fault that runtimes tolerate may now be told with other sizes, after the same operator."""
    operators = {message.split()[0] for _, message in draft.inherited}
    model, _ = write_model(draft)
    faults = model_flow(model).graph(model.graph, {}).faults
    draft.inherited.update((None, f.message) for f in faults if f.message.split()[0] in operators)


def _list_initializers(draft: Draft) -> None:
    """Before IR version 4, the inputs list the initializers. In a later one they are defaults."""
    root = draft.root
    used = needed([*(output.slot for output in root.outputs), *root.kept.values()])[1]
    stored = {slot for slot in used if slot.tensor is not None and slot.block is root}
    for slot in [slot for slot in root.inputs if slot.tensor is not None and slot not in stored]:
        del root.inputs[slot]
    for slot in sorted(stored - root.inputs.keys(), key=lambda slot: slot.serial):
        draft.add_input(slot)
