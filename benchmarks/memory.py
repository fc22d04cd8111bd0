"""Robust accuracy against the memory's bytes: derpll beside the rivals and joint training.

It runs whichever cells are not yet finished, prints the table, and draws the plot.
"""

import argparse
import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import matplotlib
from matplotlib.figure import Figure

import derpll
from derpll.experiments.summary import spread

OURS, RIVALS = "calibrated", ("der++", "flair")
IMAGE_BYTES = 3 * 32 * 32
FIGURES = ("clean", "pgd20", "robust")
# In the plot, so that equal scores at equal bytes do not hide each other.
SIDEWAYS = {"der++": 1 / 1.05, OURS: 1, "flair": 1.05}


class Arm(NamedTuple):
    """A method, with the bytes of `images` raw images for each class."""

    method: str
    images: int = 0
    is_condensed: bool = False

    @property
    def form(self) -> str:
        return "condensed" if self.is_condensed else "raw"

    @property
    def limit(self) -> dict:
        if self.is_condensed:
            return {"memory_bytes": f"{self.images}images"}
        return {"memory": self.images} if self.images else {}


JOINT = Arm("joint")
# The least share of joint's accuracy, in percent.
TARGETS = {
    Arm(OURS, 100, True): {"clean": 95, "robust": 95},
    Arm(OURS, 10, True): {"clean": 80, "robust": 80},
    Arm(OURS, 100): {"robust": 90},
}
RIVAL_ARMS = [Arm(method, *memory) for memory in ((100,), (10,), (10, True)) for method in RIVALS]

Scores = dict[Arm, list[dict]]
"""The final class-incremental figures of each seed."""


def measure(arm: Arm, seeds: int, **flags: object) -> list[dict]:
    summary = derpll.compare(
        dataset="cifar10",
        class_order="random",
        method=arm.method,
        seeds=seeds,
        **arm.limit,
        **flags,
    )
    files = (Path(summary["out"], cell["directory"], "results.json") for cell in summary["cells"])
    return [json.loads(file.read_text())["final"]["class_incremental"] for file in files]


def share(scores: Scores, arm: Arm, figure: str) -> float:
    pairs = list(zip(scores[arm], scores[JOINT], strict=False))
    return 100 * sum(own[figure] for own, _ in pairs) / sum(joint[figure] for _, joint in pairs)


def lead(ours: list[dict], theirs: list[dict]) -> str:
    found = spread([a["robust"] - b["robust"] for a, b in zip(ours, theirs, strict=False)])
    interval = " ({:.1f} to {:.1f})".format(*found["interval"]) if found["interval"] else ""
    return f"{found['mean']:+.1f}{interval}"


def show(scores: Scores) -> None:
    print("method | memory | seeds | clean | PGD-20 | strong | % of joint | calibrated's lead")
    for arm, runs in scores.items():
        spreads = (spread([run[figure] for run in runs]) for figure in FIGURES)
        row = [arm.method, f"{arm.images} {arm.form}" if arm.images else "all", len(runs)]
        row += [f"{s['mean']:.1f}" + (f" ± {s['sd']:.1f}" if runs[1:] else "") for s in spreads]
        row += [f"{share(scores, arm, 'clean'):.0f}/{share(scores, arm, 'robust'):.0f}"]
        if arm.method in RIVALS:
            same_bytes = [each for each in TARGETS if each.images == arm.images]
            row += [f"{each.form} {lead(scores[each], runs)}" for each in same_bytes]
        print(*row, sep=" | ")


def draw(scores: Scores, path: Path) -> None:
    robust = {arm: spread([run["robust"] for run in runs]) for arm, runs in scores.items()}
    curves = defaultdict(list)
    for arm in sorted(scores.keys() - {JOINT}, key=lambda a: (a.method, -a.is_condensed, a.images)):
        curves[arm.method, arm.form].append(arm)
    figure = Figure(figsize=(7.5, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.axhline(robust[JOINT]["mean"], color="grey", linestyle=":", label="joint, on all the data")
    for (method, form), arms in curves.items():
        colour = f"C{(OURS, *RIVALS).index(method)}"
        axes.errorbar(
            [arm.images * IMAGE_BYTES * SIDEWAYS[method] for arm in arms],
            [robust[arm]["mean"] for arm in arms],
            [robust[arm]["sd"] or 0 for arm in arms],
            fmt="o-" if form == "condensed" else "s--",
            color=colour,
            markerfacecolor=colour if form == "condensed" else "white",
            label=f"{method}{' (ours)' * (method == OURS)}, {form}",
        )
    ticks = {
        n * IMAGE_BYTES: f"{n * IMAGE_BYTES / 1000:.0f} kB, or {n} raw images" for n in (10, 100)
    }
    axes.set(xscale="log", xlabel="Memory for each class", ylabel="Robust accuracy, %")
    axes.set_xticks(list(ticks), list(ticks.values()))
    axes.set_ylim(bottom=0)
    axes.margins(x=0.2)
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    figure.suptitle(
        "CIFAR-10 in five tasks, class-incremental; strong attack, L∞ ε = 8/255, 1,000 test images",
        fontsize="small",
    )
    with matplotlib.rc_context({"svg.hashsalt": "derpll"}):
        figure.savefig(path, metadata={"Date": None})


def misses(scores: Scores) -> list[str]:
    missed = [
        f"{arm.images} {arm.form}: {figure} is {found:.0f}% of joint's, not {least}%"
        for arm, targets in TARGETS.items()
        for figure, least in targets.items()
        if (found := share(scores, arm, figure)) < least
    ]
    for ours, times in ((Arm(OURS, 10, True), 2), (Arm(OURS, 100), 1)):
        best = max(share(scores, Arm(method, ours.images), "robust") for method in RIVALS)
        if (ratio := share(scores, ours, "robust") / best) <= times:
            missed.append(
                f"{ours.images} {ours.form}: {ratio:.2f} times the best rival, not {times}"
            )
    return missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", help="a copy of CIFAR-10; default: download it")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rival-seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--out", type=Path, default=Path("runs/memory"))
    flags = vars(parser.parse_args())
    seeds, rival_seeds = flags.pop("seeds"), flags.pop("rival_seeds")
    scores = {arm: measure(arm, seeds, **flags) for arm in (JOINT, *TARGETS)}
    scores |= {arm: measure(arm, rival_seeds, **flags) for arm in RIVAL_ARMS}
    show(scores)
    draw(scores, flags["out"] / "memory.svg")
    for miss in (missed := misses(scores)):
        print(f"Missed: {miss}")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
