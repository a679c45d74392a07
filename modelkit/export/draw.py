"""`mk.draw`: a picture of a model."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable

from modelkit.errors import BuildValueError, did_you_mean
from modelkit.export.diagram import Diagram
from modelkit.export.dot import to_dot, to_svg
from modelkit.export.mermaid import to_mermaid
from modelkit.extras import MissingExtraError
from modelkit.model import Model, ModelLike, as_model, from_bundle, legible
from modelkit.protos.walk import all_nodes
from modelkit.storage.load import load

MAX_NODES = 80

_WRITERS: dict[str, Callable[[Diagram], str]] = {
    "mermaid": to_mermaid,
    "dot": to_dot,
    "svg": to_svg,
}


def draw(
    model: ModelLike,
    format: str = "mermaid",
    *,
    mark: str | Iterable[str] | None = None,
    max_nodes: int | None = MAX_NODES,
    depth: int | None = None,
) -> str:
    """A picture of a model, as text. It needs no weights.

    Args:
        model: A `Model`, an `onnx.ModelProto` or a path.
        format: `"mermaid"`, `"dot"`, or `"svg"`, which needs graphviz.
        mark: Names of values. The nodes that make them stand out.
        max_nodes: A graph of more nodes has its scopes folded. None never folds.
        depth: How many levels of scope to open, in place of `max_nodes`.

    Raises:
        BuildError: There is no such format, or no node makes a marked value.

    Example:
        >>> print(mk.draw(mk.parse("g (float x) => (float y) { y = Relu(x) }")))
        flowchart TD
          n0(["x"]):::port
          n1["Relu"]:::operator
        ...
    """
    if format not in _WRITERS:
        raise BuildValueError(f"the format is mermaid, dot or svg, not {format!r}")
    for name, number, least in (("max_nodes", max_nodes, 1), ("depth", depth, 0)):
        if number is not None and not (isinstance(number, int) and number >= least):
            raise BuildValueError(f"{name} is a number from {least} up, not {number!r}")
    if isinstance(model, str | os.PathLike):
        model = from_bundle(*load(model, on_bad_data=lambda _: None))
    model = legible(as_model(model))
    marked = {mark} if isinstance(mark, str) else set(mark or ())
    if marked:
        made = {name for node in all_nodes(model.bundle.proto) for name in node.output}
        for name in sorted(marked - made):
            raise BuildValueError(f"no node makes {name!r}{did_you_mean(name, map(str, made))}")
    return _WRITERS[format](Diagram(model, marked, max_nodes, depth))


def notebook_pictures(model: Model) -> dict[str, str]:
    """A picture by its media type. Without graphviz, the notebook draws it."""
    try:
        return {"image/svg+xml": draw(model, "svg")}
    except MissingExtraError:
        return {"text/vnd.mermaid": draw(model)}
