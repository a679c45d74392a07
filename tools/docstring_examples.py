"""A Griffe extension, loaded by mkdocs.yml, that shows the examples of docstrings as code.

Griffe reads a doctest only under `Examples:`. Under `Example:` it is Markdown, in which `>>>` is
three nested quotations and a list of results is a link.
"""

import re
from typing import Any

import griffe


class DoctestsAsCode(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)
