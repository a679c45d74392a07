"""A model's metadata entries."""

from __future__ import annotations

from collections.abc import Mapping

from onnx import ModelProto

from modelkit.errors import BuildTypeError, require_utf8


def set_metadata(model: ModelProto, changes: Mapping[str, str | None]) -> None:
    """Add, change or (with None) remove entries, keeping the order of the rest."""
    entries = {entry.key: entry for entry in model.metadata_props}
    for key, value in changes.items():
        if not isinstance(key, str) or not isinstance(value, str | None):
            raise BuildTypeError(f"metadata holds strings, not {key!r}: {value!r}; use str()")
        require_utf8(key, value)
        if value is None:
            if key in entries:
                model.metadata_props.remove(entries[key])
        elif key in entries:
            entries[key].value = value
        else:
            model.metadata_props.add(key=key, value=value)
