"""Timing, and the rows of the tables that the benchmarks print."""

import gc
import statistics
import subprocess
import sys
import time
from pathlib import Path

HEADER = "| Work | modelkit | Peer | Ratio | Target |\n|---|--:|--:|--:|--:|"


def seconds(work, repeats=7):
    """The median time of some calls."""
    time.sleep(0.2)  # The threads of the last library to run spin for a while.
    times = []
    for _ in range(repeats):
        gc.collect()
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def in_new_process(setup, work, repeats=5):
    """The median time of the statement `work`, each time after `setup` in a new interpreter."""
    program = f"import time\n{setup}\nstart = time.perf_counter()\n{work}\n"
    program += "print(time.perf_counter() - start)"
    command, root = [sys.executable, "-c", program], Path(__file__).parent.parent
    runs = (subprocess.check_output(command, cwd=root) for _ in range(repeats))
    return statistics.median(map(float, runs))


def row(work, ours, peer, target=None):
    verdict = "" if target is None else f"{target}" + " (missed)" * (ours / peer > target)
    times = f"{ours * 1e3:,.1f} ms | {peer * 1e3:,.1f} ms"
    print(f"| {work} | {times} | {ours / peer:.2f} | {verdict} |", flush=True)
