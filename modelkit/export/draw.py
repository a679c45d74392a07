"""`mk.draw`: a picture of a model, as DOT, SVG or Mermaid."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator

from modelkit.errors import BuildValueError, ModelkitError, did_you_mean, printable
from modelkit.export.diagram import COLOURS, Box, Diagram, Shape
from modelkit.extras import MissingExtraError, import_extra
from modelkit.model import Model, ModelLike, as_model, from_bundle, legible
from modelkit.protos.walk import all_nodes
from modelkit.storage.load import load

# A diagram in graphviz's DOT language, and as the SVG that graphviz makes of it.

_HEADER = """digraph model {
  graph [fontname="Helvetica", fontsize=11, labeljust=l, ranksep=0.3, nodesep=0.3];
  node [fontname="Helvetica", fontsize=11, shape=box, height=0.3, margin="0.12,0.05"];
  edge [fontname="Helvetica", fontsize=9, color="#57606a", fontcolor="#57606a", arrowsize=0.7];"""

_STYLES = {
    "port": ', style="filled,rounded"',
    "operator": ", style=filled",
    "folded": ", style=filled, shape=box3d",
    "marked": ", style=filled, penwidth=3",
}


def to_dot(diagram: Diagram) -> str:
    lines = [_HEADER, *_dot_parts(diagram.parts, "  ")]
    for start, end, label in diagram.arrows:
        lines.append(f"  {start} -> {end}" + (f' [label=" {_dot_text(label)}"];' if label else ";"))
    return "\n".join([*lines, "}\n"])


def to_svg(diagram: Diagram) -> str:
    graphviz = import_extra("graphviz", "drawing SVG")
    try:
        svg: str = graphviz.pipe_string("dot", "svg", to_dot(diagram), encoding="utf-8", quiet=True)
    except graphviz.ExecutableNotFound:
        raise MissingExtraError(
            "drawing SVG needs Graphviz's `dot` program on PATH; see https://graphviz.org/download/"
        ) from None
    except graphviz.CalledProcessError as error:
        cause = printable(str(error.stderr).strip())
        raise ModelkitError(f"graphviz cannot lay the model out: {cause}") from None
    return svg[svg.index("<svg") :]  # Without the XML prologue, it can also go inside HTML.


def _dot_parts(parts: list[Shape | Box], indent: str) -> Iterator[str]:
    for part in parts:
        if isinstance(part, Box):
            style = 'style=filled, fillcolor="#f6f8fa"' if part.is_subgraph else "style=dashed"
            yield f"{indent}subgraph cluster_{part.id} {{"
            yield f'{indent}  graph [label="{_dot_text(part.title)}", color="#8c959f", {style}];'
            yield from _dot_parts(part.parts, indent + "  ")
            yield indent + "}"
            continue
        fill, outline = COLOURS[part.role]
        label = "\\n".join(map(_dot_text, part.lines))
        extra = _STYLES[part.role]
        tooltip = _dot_text(part.tooltip.replace("\\", "\\\\"))  # Its backslashes are read twice.
        extra += f', tooltip="{tooltip}"' if tooltip else ""
        yield f'{indent}{part.id} [label="{label}", fillcolor="{fill}", color="{outline}"{extra}];'


def _dot_text(text: str) -> str:
    """Graphviz reads both backslash escapes and HTML entities in a label."""
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")


# A diagram as a Mermaid flowchart.

_BRACKETS = {"port": ("([", "])"), "folded": ("[[", "]]")}

# Mermaid reads HTML, Markdown, mathematics, icons and its own directives in a label. So only
# letters, digits and the punctuation that means nothing where it stands are left as they are.
_SPECIAL = re.compile(
    r"[^\w ,/=?…\[\]{}.+-]|(?<![^\W_])_|_(?![^\W_])|\.(?!\d)|^[ +=-]|\](?=[\[(])|[ﬂß]"
)


def to_mermaid(diagram: Diagram) -> str:
    lines = ["flowchart TD", *_mermaid_parts(diagram.parts, "  ")]
    for start, end, label in diagram.arrows:
        lines.append(
            f'  {start} -->|"{_mermaid_text(label)}"| {end}' if label else f"  {start} --> {end}"
        )
    for role, (fill, outline) in COLOURS.items():
        width = ",stroke-width:3px" if role == "marked" else ""
        if any(line.endswith(f":::{role}") for line in lines):
            lines.append(f"  classDef {role} fill:{fill},stroke:{outline},color:#1f2328{width}")
    return "\n".join(lines) + "\n"


def _mermaid_parts(parts: list[Shape | Box], indent: str) -> Iterator[str]:
    for part in parts:
        if isinstance(part, Box):
            yield f'{indent}subgraph {part.id} ["{_mermaid_text(part.title)}"]'
            yield from _mermaid_parts(part.parts, indent + "  ")
            yield f"{indent}end"
            style = "fill:#8c959f22" if part.is_subgraph else "fill:none,stroke-dasharray:4"
            yield f"{indent}style {part.id} {style},stroke:#8c959f"
        else:
            opening, closing = _BRACKETS.get(part.role, ("[", "]"))
            label = "<br>".join(map(_mermaid_text, part.lines))
            yield f'{indent}{part.id}{opening}"{label}"{closing}:::{part.role}'


def _mermaid_text(text: str) -> str:
    return _SPECIAL.sub(lambda match: f"#{ord(match[0])};", text) or " "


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
