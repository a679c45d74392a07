"""The reference lists the public names, and each that it lists exists."""

import pkgutil
import re
from pathlib import Path

import modelkit as mk
from modelkit.protos.types import SCALAR_TYPES

REFERENCE = (Path(__file__).parents[1] / "docs" / "reference.md").read_text()
DOCUMENTED = re.findall(r"^::: (\S+)$", REFERENCE, re.MULTILINE)


def test_each_documented_name_resolves():
    assert len([pkgutil.resolve_name(name) for name in DOCUMENTED]) > 50


def test_each_exported_name_is_documented():
    exported = set(mk.__all__) - set(SCALAR_TYPES) - {"op", "text"}
    assert {f"modelkit.{name}" for name in exported} <= set(DOCUMENTED)
