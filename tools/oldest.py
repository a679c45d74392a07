"""Print pip constraints for the oldest allowed version of each dependency, the extras' included."""

import re
import tomllib
from pathlib import Path

FOR_DEVELOPERS = ("test", "benchmarks", "dev")

project = tomllib.loads(Path(__file__).parents[1].joinpath("pyproject.toml").read_text())["project"]
extras = (v for k, v in project["optional-dependencies"].items() if k not in FOR_DEVELOPERS)
for requirement in sorted(set(project["dependencies"]).union(*extras)):
    if not requirement.startswith(project["name"]):
        if not re.fullmatch(r"[\w-]+>=[\d.]+", requirement):
            raise SystemExit(f"{requirement} needs a lower bound")
        print(requirement.replace(">=", "=="))
