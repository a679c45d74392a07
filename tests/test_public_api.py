"""The public names and signatures, which every later release must keep.

public_api.txt only grows: a signature that gains a parameter gets a new line, and its old line
stays. `python tests/test_public_api.py` prints the lines that are missing.
"""

import ast
import inspect
from pathlib import Path

import modelkit as mk
from modelkit import backend
from modelkit.protos.types import SCALAR_TYPES


def described(name, item):
    if inspect.isroutine(item):
        parameters = inspect.signature(item).parameters.values()
        plain = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
        return f"{name}{inspect.Signature(plain)}"
    return name


def members(name, cls):
    if issubclass(cls, BaseException):
        yield f"{name}: {', '.join(base.__name__ for base in cls.__bases__)}"
        return
    yield described(f"{name}.__init__", cls.__init__)
    for member, item in inspect.getmembers(cls):
        is_operator = member[0].isupper() and member != "T"
        if not member.startswith("_") and not is_operator and member not in ("over", "bundle"):
            yield described(f"{name}.{member}", item)


def public_api():
    yield described("modelkit.op.custom", mk.op.custom)
    for module in (mk, mk.text, backend, mk.xp, mk.xp.fft, mk.xp.linalg, mk.xp.special):
        for name in sorted(set(module.__all__) - set(SCALAR_TYPES)):
            item, path = getattr(module, name), f"{module.__name__}.{name}"
            yield from members(path, item) if inspect.isclass(item) else [described(path, item)]


PINNED = Path(__file__).with_name("public_api.txt").read_text().splitlines()


def parameters(line):
    """A line's parameters: those by position, in order, and the others. Each has its default."""
    listed = ast.parse(f"def f({line.partition('(')[2]}: ...").body[0].args
    by_position = [*listed.posonlyargs, *listed.args]
    defaults = [None] * (len(by_position) - len(listed.defaults)) + listed.defaults
    ordered = [(a.arg, d and ast.dump(d)) for a, d in zip(by_position, defaults, strict=True)]
    named = zip(listed.kwonlyargs, listed.kw_defaults, strict=True)
    starred = {(a.arg, "*") for a in (listed.vararg, listed.kwarg) if a}
    return ordered, {(a.arg, d and ast.dump(d)) for a, d in named} | starred


def still_works(pinned, current):
    if "(" not in pinned or "(" not in current:
        return pinned == current
    (old_ordered, old_named), (ordered, named) = parameters(pinned), parameters(current)
    added = [*ordered[len(old_ordered) :], *(named - old_named)]
    kept = ordered[: len(old_ordered)] == old_ordered and old_named <= named
    return kept and all(default for _, default in added)


def unpinned():
    return [line for line in public_api() if line not in PINNED]


def test_every_public_name_is_pinned():
    assert unpinned() == []


def test_every_pinned_call_still_works():
    current = {line.partition("(")[0]: line for line in public_api()}
    broken = [p for p in PINNED if not still_works(p, current.get(p.partition("(")[0], ""))]
    assert broken == []


if __name__ == "__main__":
    for line in unpinned():
        print(line)
