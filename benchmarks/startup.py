"""How soon the command answers, beside the time that Python takes to import torch."""

import statistics
import subprocess
import sys
import time

LIMIT_SECONDS = 0.3
ROUNDS = 7


def seconds(*arguments: str) -> float:
    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> int:
    torch_import = seconds("-c", "import torch")
    print(f"import torch: {torch_import:.2f} s")
    times = {
        command: seconds("-m", "derpll", *command.split())
        for command in ("--version", "--help", "run --help")
    }
    for command, taken in times.items():
        print(f"derpll {command}: {taken:.2f} s, {taken / torch_import:.2f} of that")
    print(f"limit {LIMIT_SECONDS} s")
    return int(max(times.values()) > LIMIT_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
