"""Timing, and the rows of the tables that the benchmarks print."""

import gc
import statistics
import subprocess
import sys
import time
from pathlib import Path

HEADER = "| Work | modelkit | Peer | Ratio | Target |\n|---|--:|--:|--:|--:|"


def seconds(*works, rounds=7, calls=1, clock=time.perf_counter):
    """The median time of each work. They take turns, so that a slow spell falls on all alike."""
    times = [[] for _ in works]
    for _ in range(rounds):
        for work, own in zip(works, times, strict=True):
            time.sleep(0.2)  # The threads of the last library to run spin for a while.
            gc.collect()
            for _ in range(calls):
                start = clock()
                work()
                own.append(clock() - start)
    return [statistics.median(own) for own in times]


def in_new_processes(setup, *statements, rounds=9):
    """The median time of each statement, every time after `setup` in a new interpreter."""

    def once(statement):
        program = f"import time\n{setup}\nstart = time.perf_counter()\n{statement}\n"
        command = [sys.executable, "-c", program + "print(time.perf_counter() - start)"]
        return float(subprocess.check_output(command, cwd=Path(__file__).parent.parent))

    times = [list(map(once, statements)) for _ in range(rounds)]
    return [statistics.median(own) for own in zip(*times, strict=True)]


def calls(work, *arguments):
    """How many functions, of Python or of C, the work calls."""
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += event in ("call", "c_call")

    sys.setprofile(note)
    try:
        work(*arguments)
    finally:
        sys.setprofile(None)
    return count


def row(work, ours, peer, target=None):
    verdict = "" if target is None else f"{target}" + " (missed)" * (ours / peer > target)
    digits = 1 + (min(ours, peer) < 0.01) + (min(ours, peer) < 0.001)
    times = f"{ours * 1e3:,.{digits}f} ms | {peer * 1e3:,.{digits}f} ms"
    print(f"| {work} | {times} | {ours / peer:.2f} | {verdict} |", flush=True)
