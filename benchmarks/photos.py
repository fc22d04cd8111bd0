"""`derpll learn` on a folder of five classes, three and then two, scored on photos it never saw.

The last fifth of each class, by file name, is the test set. Other flags go to `derpll learn`.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TARGETS = {"clean": 75, "pgd20": 58}
LIMIT_SECONDS = 600
FIRST_CLASSES = 3


def derpll(*arguments: object) -> dict:
    command = [sys.executable, "-m", "derpll", *map(str, arguments), "--json", "--quiet"]
    return json.loads(subprocess.check_output(command))


def divide(photos: Path, root: Path) -> None:
    for index, folder in enumerate(sorted(filter(Path.is_dir, photos.iterdir()))):
        files = sorted(folder.iterdir())
        for rank, file in enumerate(files):
            month = "january" if index < FIRST_CLASSES else "march"
            link = root / ("test" if rank >= 0.8 * len(files) else month) / folder.name / file.name
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file.resolve())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    options, flags = parser.parse_known_args()
    scores, times = [], []
    with tempfile.TemporaryDirectory() as name:
        divide(options.photos, root := Path(name))
        for seed in range(options.seeds):
            model, start = root / f"model-{seed}", time.perf_counter()
            derpll("learn", model, root / "january", "--eps=4/255", f"--seed={seed}", *flags)
            held_out = derpll("learn", model, root / "march")["all"]
            times.append(time.perf_counter() - start)
            scores.append(derpll("evaluate", model, root / "test")["class_incremental"])
            figures = (
                f"{score['clean']:.1f}/{score['pgd20']:.1f} (strong {score['robust']:.1f}) on "
                f"{score['images']} {split} images"
                for split, score in (("test", scores[-1]), ("held-out", held_out))
            )
            print(f"seed {seed}: {', '.join(figures)}, {times[-1]:.0f} s", flush=True)
    means = {key: statistics.mean(score[key] for score in scores) for key in TARGETS}
    print(
        f"Class-incremental, clean/PGD-20 at ε = 4/255: {means['clean']:.1f}/{means['pgd20']:.1f} "
        f"(target {TARGETS['clean']}/{TARGETS['pgd20']} in {LIMIT_SECONDS} s)"
    )
    return int(max(times) > LIMIT_SECONDS or any(means[key] < TARGETS[key] for key in TARGETS))


if __name__ == "__main__":
    sys.exit(main())
