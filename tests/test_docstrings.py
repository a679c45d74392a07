"""The `>>>` examples in the package's docstrings run, and print what they show."""

import ast
import doctest
from pathlib import Path

import numpy as np
import pytest

import modelkit as mk

PACKAGE = Path(__file__).parent.parent / "modelkit"


def docstrings_with_examples():
    """Read from the source, so that properties, constants and wrapped functions all count."""
    for path in sorted(PACKAGE.rglob("*.py")):
        source = path.read_text(encoding="utf-8")
        for node in ast.walk(ast.parse(source)) if ">>> " in source else ():
            match node:
                case ast.Expr(ast.Constant(str(text))) if ">>> " in text:
                    name = f"{path.relative_to(PACKAGE)}:{node.lineno}"
                    yield pytest.param(text, path, node.lineno, id=name)


@pytest.mark.parametrize(("text", "path", "line"), list(docstrings_with_examples()))
def test_a_docstring_shows_what_its_example_gives(text, path, line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__", "mk": mk, "op": mk.op, "np": np}
    test = doctest.DocTestParser().get_doctest(text, names, path.stem, str(path), line - 1)
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    report = []
    assert not runner.run(test, out=report.append).failed, "".join(report)
