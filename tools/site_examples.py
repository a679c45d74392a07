"""An mkdocs hook: `<!-- example: name -->` becomes an example's source, text and picture."""

import contextlib
import io
import re
import runpy
from pathlib import Path
from typing import Any
from unittest import mock

import modelkit as mk

EXAMPLES = Path(__file__).parent.parent / "examples"
MAX_LINES = 60


def on_page_markdown(markdown: str, **_: Any) -> str:
    return re.sub(r"<!-- example: (\w+) -->", lambda match: _tabs(match[1]), markdown)


def _tabs(name: str) -> str:
    path = EXAMPLES / f"{name}.py"
    source = path.read_text(encoding="utf-8")
    tabs = {"Python": f"```python\n{source}```"}
    if "hf_hub_download" not in source:  # The site builds offline.
        with contextlib.redirect_stdout(io.StringIO()), mock.patch("sys.argv", [str(path)]):
            model = runpy.run_path(str(path))["model"]
        lines = str(model).splitlines()
        shown = lines if len(lines) <= MAX_LINES else [*lines[:MAX_LINES], "# and so on"]
        tabs["Text"] = "```onnx\n" + "\n".join(shown) + "\n```"
        svg = mk.draw(model, format="svg")
        tabs["Picture"] = "<div>" + " ".join(svg[svg.index("<svg") :].splitlines()) + "</div>"
    return "\n\n".join(
        f'=== "{title}"\n\n' + "\n".join(f"    {line}" for line in body.splitlines())
        for title, body in tabs.items()
    )
