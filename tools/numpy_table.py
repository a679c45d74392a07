"""Write the table of docs/numpy-functions.md: `python -m tools.numpy_table`."""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from tests.support import numpy_sweep as sweep

PAGE = Path(__file__).parents[1] / "docs" / "numpy-functions.md"
PATTERN = re.compile(r"^\| Outcome .*\n(\|.*\n)+", re.MULTILINE)


def header(version: str) -> str:
    minor = ".".join(version.split(".")[:2])
    return f"| Outcome with NumPy {minor} | Module | Count | Functions |\n|---|---|--:|---|\n"


def table() -> str:
    cells: defaultdict[tuple[int, str], list[str]] = defaultdict(list)
    for name in sorted(sweep.swept()):
        module = f"numpy.{name.partition('.')[0]}" if re.match(r"(fft|linalg)\.", name) else "numpy"
        short = f"numpy.{name}".removeprefix(f"{module}.")
        cells[sweep.OUTCOMES.index(sweep.outcome(name)), module].append(f"`{short}`")
    return header(np.__version__) + "".join(
        f"| {sweep.OUTCOMES[outcome]} | `{module}` | {len(names)} | {' '.join(names)} |\n"
        for (outcome, module), names in sorted(cells.items())
    )


if __name__ == "__main__":
    PAGE.write_text(PATTERN.sub(table(), PAGE.read_text(encoding="utf-8")), encoding="utf-8")
