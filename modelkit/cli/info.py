"""`modelkit info`"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from modelkit.cli import options
from modelkit.cli.models import read_model
from modelkit.cli.terminal import say
from modelkit.cli.values import emit_json
from modelkit.errors import printable
from modelkit.export.summary import summarize

_KEY_WIDTH, _VALUE_WIDTH = 40, 200


def info(path: options.ModelPath, json: options.AsJson = False) -> None:
    """Show a model's signature, opsets, operators and size."""
    facts = summarize(read_model(path, needs_weights=False))
    facts["file_bytes"] = os.path.getsize(path) if os.path.isfile(path) else None
    if json:
        emit_json(facts)
        return
    opsets = (f"{domain or 'ai.onnx'} {version}" for domain, version in facts["opsets"].items())
    overview = {
        "name": facts["name"],
        "producer": facts["producer"],
        "IR version": facts["ir_version"],
        "opsets": ", ".join(opsets),
        "functions": ", ".join(facts["functions"]),
        "nodes": f"{facts['nodes']:,}",
        "parameters": f"{facts['parameters']:,} ({_size(facts['parameter_bytes'])})",
        "file size": _size(facts["file_bytes"]) if facts["file_bytes"] else "",
    }
    _section("model", {key: value for key, value in overview.items() if value})
    for title in ("inputs", "outputs", "operators", "metadata"):
        _section(title, facts[title])


def _section(title: str, entries: Mapping[str, Any]) -> None:
    rows = [(printable(key), printable(str(value))) for key, value in entries.items()]
    if rows:
        width = min(_KEY_WIDTH, max(len(key) for key, _ in rows))
        lines = (
            f"  {key:{width}}  {value[:_VALUE_WIDTH]}{'...' if value[_VALUE_WIDTH:] else ''}"
            for key, value in rows
        )
        say("\n".join([title, *lines]), "cyan")


def _size(count: int) -> str:
    for unit, size in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count} bytes"
