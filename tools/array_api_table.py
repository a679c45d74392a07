"""Write the table of docs/array-api.md: `python tools/array_api_table.py`."""

import re
from operator import attrgetter
from pathlib import Path

import array_api_strict as strict

from modelkit import xp

PAGE = Path(__file__).parents[1] / "docs" / "array-api.md"
HEADER = "| Family | Offered | Functions | Left out |\n|---|--:|---|---|\n"


def standard_functions() -> list[str]:
    """The standard's functions, as its reference namespace lists them."""
    names = [name for name in strict.__all__ if not re.search("(?i)strict|^Device", name)]
    names += [
        f"{part}.{name}" for part in ("fft", "linalg") for name in getattr(strict, part).__all__
    ]
    return sorted(name for name in set(names) if callable(attrgetter(name)(strict)))


def is_offered(name: str) -> bool:
    try:
        attrgetter(name)(xp)
    except AttributeError:
        return False
    return True


def family(name: str) -> str:
    if "." in name:
        return f"`xp.{name.partition('.')[0]}`"
    module = getattr(strict, name).__module__.rpartition(".")[2]
    words = module.removesuffix("_functions").replace("_", " ").strip()
    return "Inspection" if words == "info" else words.capitalize()


def table() -> str:
    families: dict[str, list[str]] = {}
    for name in (*standard_functions(), *(f"special.{name}" for name in xp.special.__all__)):
        families.setdefault(family(name), []).append(name)

    def cell(names: list[str]) -> str:
        return " ".join(f"`{name.rpartition('.')[2]}`" for name in names)

    rows = []
    for title, names in sorted(families.items()):
        offered = list(filter(is_offered, names))
        missing = [name for name in names if name not in offered]
        count = f"{len(offered)} of {len(names)}" if "special" not in title else len(names)
        rows.append(f"| {title} | {count} | {cell(offered)} | {cell(missing)} |\n")
    return HEADER + "".join(rows)


if __name__ == "__main__":
    text = PAGE.read_text(encoding="utf-8")
    PAGE.write_text(re.sub(re.escape(HEADER) + r"(\|.*\n)*", table(), text), encoding="utf-8")
