"""The doc string and the metadata entries that most protos can have."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

from modelkit.errors import BuildTypeError, require_utf8

Metadata = Mapping[str, str]

_P = TypeVar("_P")


def set_metadata(proto: Any, changes: Mapping[str, str | None]) -> None:
    """Add, change or (with None) remove entries, keeping the order of the rest."""
    if not isinstance(changes, Mapping):
        raise BuildTypeError(f"metadata is a dict of strings, not {type(changes).__name__}")
    entries = {entry.key: entry for entry in proto.metadata_props}
    for key, value in changes.items():
        if not isinstance(key, str) or not isinstance(value, str | None):
            raise BuildTypeError(f"metadata holds strings, not {key!r}: {value!r}; use str()")
        require_utf8(key, value)
        if value is None:
            if key in entries:
                proto.metadata_props.remove(entries[key])
        elif key in entries:
            entries[key].value = value
        else:
            proto.metadata_props.add(key=key, value=value)


def metadata_of(proto: Any) -> dict[str, str]:
    return {entry.key: entry.value for entry in proto.metadata_props}


def noted(proto: _P, doc: str | None, metadata: Metadata | None) -> _P:
    """The same proto, given any doc string and entries."""
    if doc is not None and checked_text("doc", doc):
        proto.doc_string = doc  # type: ignore[attr-defined]
    if metadata is not None:
        set_metadata(proto, metadata)
    return proto


def has_notes(proto: Any) -> bool:
    return bool(proto.doc_string or proto.metadata_props)


def checked_text(role: str, value: Any) -> str:
    if not isinstance(value, str):
        raise BuildTypeError(f"{role} is a string, not {type(value).__name__}")
    require_utf8(value)
    return value
