"""Measure modelkit beside its peers, in one run: `python -m benchmarks [GROUP ...]`."""

import sys

from benchmarks import building, running, scale, text, timing

GROUPS = {"building": building, "running": running, "text": text, "scale": scale}

if __name__ == "__main__":
    for name in sys.argv[1:] or GROUPS:
        if name not in GROUPS:
            sys.exit(f"there is no group {name}; choose from {', '.join(GROUPS)}")
        print(f"\n{name}\n\n{scale.HEADER if name == 'scale' else timing.HEADER}", flush=True)
        GROUPS[name].main()
