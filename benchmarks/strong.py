"""The strong attack beside AutoAttack, on the same images: accuracy and processor time.

Each directory is a finished run, which is scored on its own test images, or a model with --images.
"""

import argparse
import sys
import time
from typing import Any

import derpll
from derpll.evaluation import PROTOCOLS

MOST_POINTS_ABOVE = 0.5
LEAST_SPEED_UP = 10


def timed(directory: str, attack: str, arguments: argparse.Namespace) -> tuple[Any, float]:
    start = time.process_time()
    figures = derpll.evaluate(directory, arguments.images, attack=attack, subset=arguments.subset)
    return figures, time.process_time() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="+")
    parser.add_argument("--images")
    parser.add_argument("--subset", default="1000")
    arguments, is_met = parser.parse_args(), True
    for directory in arguments.directories:
        (ours, fast), (theirs, slow) = (
            timed(directory, attack, arguments) for attack in ("strong", "autoattack")
        )
        print(f"{directory}: {fast:.0f} s against {slow:.0f} s, {slow / fast:.0f}x")
        is_met &= slow / fast >= LEAST_SPEED_UP
        for protocol in PROTOCOLS:
            score, standard = ours[protocol], theirs[protocol]["robust"]
            print(
                f"  {protocol}, {score['images']:,} images: clean {score['clean']:.1f}, PGD-20 "
                f"{score['pgd20']:.1f}, strong {score['robust']:.1f}, AutoAttack {standard:.1f}",
                flush=True,
            )
            is_met &= round(score["robust"] - standard, 6) <= MOST_POINTS_ABOVE
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
