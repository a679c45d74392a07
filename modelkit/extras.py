"""Packages that only some features need."""

from __future__ import annotations

import importlib
from typing import Any

from modelkit.errors import ModelkitError


class MissingExtraError(ModelkitError, ImportError):
    """An optional package, or a program that it calls, is not installed."""


def import_extra(name: str, purpose: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs the {name} package ({error}). "
            f'Run `pip install ".[{name}]"` in your clone of modelkit, or `pip install {name}`.'
        ) from None
