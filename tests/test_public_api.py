"""The public names and signatures, which every later release must keep.

When one is added, add it to public_api.txt: `python tests/test_public_api.py` prints them all.
"""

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
    for module in (mk, mk.text, backend):
        for name in sorted(set(module.__all__) - set(SCALAR_TYPES)):
            item, path = getattr(module, name), f"{module.__name__}.{name}"
            yield from members(path, item) if inspect.isclass(item) else [described(path, item)]


def test_the_public_api_is_as_pinned():
    assert list(public_api()) == Path(__file__).with_name("public_api.txt").read_text().splitlines()


if __name__ == "__main__":
    print(*public_api(), sep="\n")
