"""`python benchmarks`: every benchmark of speed and memory, one after another.

It exits with 1 if any misses its target. The machine should be otherwise idle.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data-dir", help="a copy of CIFAR-10; default: download it")
data_dir = parser.parse_args().data_dir
data = ["--data-dir", data_dir] if data_dir else []
commands = [
    *([name] for name in ("training", "startup", "scale", "selection", "own_images")),
    *([name, *data] for name in ("stream", "evaluation", "precision")),
]
if torch.cuda.is_available():
    commands.append(["main_job", "--seeds=1", "--dataset=cifar10", "--preset=paper", *data])

missed = []
for name, *arguments in commands:
    print(f"\n== {name}", flush=True)
    script = Path(__file__).with_name(f"{name}.py")
    if subprocess.run([sys.executable, script, *arguments]).returncode:
        missed.append(name)
sys.exit(f"\nMissed: {', '.join(missed)}" if missed else 0)
