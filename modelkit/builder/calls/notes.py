"""The name, doc string and metadata that a call may give its node, and those of values."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

NOTES = frozenset({"name", "doc", "metadata"})


def split_notes(
    keywords: Mapping[str, Any], own: Collection[str] = ()
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keywords that describe the node, and the others. The callee has parameters `own`."""
    notes = {key: keywords[key] for key in NOTES.intersection(keywords).difference(own)}
    return notes, {key: value for key, value in keywords.items() if key not in notes}
