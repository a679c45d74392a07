"""A diagram as a Mermaid flowchart."""

from __future__ import annotations

import re
from collections.abc import Iterator

from modelkit.export.diagram import COLOURS, Box, Diagram, Shape

_BRACKETS = {"port": ("([", "])"), "folded": ("[[", "]]")}

# Mermaid reads HTML, Markdown, mathematics, icons and its own directives in a label. So only
# letters, digits and the punctuation that means nothing where it stands are left as they are.
_SPECIAL = re.compile(
    r"[^\w ,/=?…\[\]{}.+-]|(?<![^\W_])_|_(?![^\W_])|\.(?!\d)|^[ +=-]|\](?=[\[(])|[ﬂß]"
)


def to_mermaid(diagram: Diagram) -> str:
    lines = ["flowchart TD", *_parts(diagram.parts, "  ")]
    for start, end, label in diagram.arrows:
        lines.append(
            f'  {start} -->|"{_escaped(label)}"| {end}' if label else f"  {start} --> {end}"
        )
    for role, (fill, outline) in COLOURS.items():
        width = ",stroke-width:3px" if role == "marked" else ""
        if any(line.endswith(f":::{role}") for line in lines):
            lines.append(f"  classDef {role} fill:{fill},stroke:{outline},color:#1f2328{width}")
    return "\n".join(lines) + "\n"


def _parts(parts: list[Shape | Box], indent: str) -> Iterator[str]:
    for part in parts:
        if isinstance(part, Box):
            yield f'{indent}subgraph {part.id} ["{_escaped(part.title)}"]'
            yield from _parts(part.parts, indent + "  ")
            yield f"{indent}end"
            style = "fill:#8c959f22" if part.is_subgraph else "fill:none,stroke-dasharray:4"
            yield f"{indent}style {part.id} {style},stroke:#8c959f"
        else:
            opening, closing = _BRACKETS.get(part.role, ("[", "]"))
            label = "<br>".join(map(_escaped, part.lines))
            yield f'{indent}{part.id}{opening}"{label}"{closing}:::{part.role}'


def _escaped(text: str) -> str:
    return _SPECIAL.sub(lambda match: f"#{ord(match[0])};", text) or " "
