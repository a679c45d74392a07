"""A diagram in graphviz's DOT language, and as the SVG that graphviz makes of it."""

from __future__ import annotations

from collections.abc import Iterator

from modelkit.errors import ModelkitError, printable
from modelkit.export.diagram import COLOURS, Box, Diagram, Shape
from modelkit.extras import MissingExtraError, import_extra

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
    lines = [_HEADER, *_parts(diagram.parts, "  ")]
    for start, end, label in diagram.arrows:
        lines.append(f"  {start} -> {end}" + (f' [label=" {_escaped(label)}"];' if label else ";"))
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


def _parts(parts: list[Shape | Box], indent: str) -> Iterator[str]:
    for part in parts:
        if isinstance(part, Box):
            style = 'style=filled, fillcolor="#f6f8fa"' if part.is_subgraph else "style=dashed"
            yield f"{indent}subgraph cluster_{part.id} {{"
            yield f'{indent}  graph [label="{_escaped(part.title)}", color="#8c959f", {style}];'
            yield from _parts(part.parts, indent + "  ")
            yield indent + "}"
            continue
        fill, outline = COLOURS[part.role]
        label = "\\n".join(map(_escaped, part.lines))
        extra = _STYLES[part.role]
        tooltip = _escaped(part.tooltip.replace("\\", "\\\\"))  # Its backslashes are read twice.
        extra += f', tooltip="{tooltip}"' if tooltip else ""
        yield f'{indent}{part.id} [label="{label}", fillcolor="{fill}", color="{outline}"{extra}];'


def _escaped(text: str) -> str:
    """Graphviz reads both backslash escapes and HTML entities in a label."""
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
