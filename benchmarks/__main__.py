"""Measure modelkit beside its peers, in one run: `python -m benchmarks [GROUP ...]`."""

import sys

from benchmarks import (
    building,
    editing,
    engine_growth,
    operators,
    passes,
    precision,
    running,
    scale,
    simplifying,
    target,
    text,
    timing,
    tracing,
    verifying,
)

GROUPS = {
    "building": building,
    "tracing": tracing,
    "editing": editing,
    "passes": passes,
    "running": running,
    "operators": operators,
    "engine_growth": engine_growth,
    "text": text,
    "scale": scale,
    "simplifying": simplifying,
    "precision": precision,
    "verifying": verifying,
    "target": target,
}

if __name__ == "__main__":
    for name in sys.argv[1:] or GROUPS:
        if name not in GROUPS:
            sys.exit(f"there is no group {name}; choose from {', '.join(GROUPS)}")
        print(f"\n{name}\n\n{getattr(GROUPS[name], 'HEADER', timing.HEADER)}", flush=True)
        GROUPS[name].main()
