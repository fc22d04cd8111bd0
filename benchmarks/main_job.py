"""The whole `derpll run` command under several seeds: its accuracy, wall time and peak memory.

Flags that are not listed here go to `derpll run`.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

COLUMNS = [
    (protocol, figure)
    for protocol in ("class_incremental", "task_aware")
    for figure in ("clean", "pgd20", "robust")
]
BYTES_IN_MAXRSS = 1 if sys.platform == "darwin" else 1024


def measure(flags: list[str], out: Path) -> list[float]:
    if out.exists():
        sys.exit(f"{out} exists, and a resumed run cannot be timed. Give another --out.")
    start = time.perf_counter()
    command = [sys.executable, "-m", "derpll", "run", "--quiet", f"--out={out}", *flags]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(os.waitstatus_to_exitcode(status))
    seconds, gigabytes = time.perf_counter() - start, usage.ru_maxrss * BYTES_IN_MAXRSS / 1e9
    final = json.loads((out / "results.json").read_text())["final"]
    return [*(final[protocol][figure] for protocol, figure in COLUMNS), seconds, gigabytes]


def show(label: str, row: list[float]) -> None:
    layout = "{:>6}  {:>7.1f}/{:.1f}/{:.1f}  {:.1f}/{:.1f}/{:.1f}  {:>7.0f}  {:>7.2f}"
    print(layout.format(label, *row), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seeds", type=int, default=3, help="how many, from 0 up")
    parser.add_argument("--out", type=Path, default=Path("runs/main-job"))
    arguments, flags = parser.parse_known_args()
    print("  seed  class-incremental      task-aware  seconds  peak GB  (clean/PGD-20/robust)")
    rows = []
    for seed in range(arguments.seeds):
        rows.append(measure([*flags, f"--seed={seed}"], arguments.out / f"seed-{seed}"))
        show(str(seed), rows[-1])
    show("mean", [statistics.mean(column) for column in zip(*rows, strict=True)])


if __name__ == "__main__":
    main()
