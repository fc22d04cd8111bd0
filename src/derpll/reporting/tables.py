"""Results as text, laid out like the paper's Table 1."""

from collections.abc import Mapping, Sequence
from typing import Any

from derpll.errors import printable

Figures = Mapping[str, Any]

PROTOCOL_NAMES = {"class_incremental": "class-incremental", "task_aware": "task-aware"}
METRIC_NAMES = {
    "task_average": "Average over tasks",
    "incremental_average": "Average over stages",
    "forgetting": "Forgetting",
    "backward_transfer": "Backward transfer",
}

_CHOICES = {"class_incremental": "all classes so far", "task_aware": "the task's own classes"}
_MOST_TASK_COLUMNS = 10


def results_text(results: Figures) -> str:
    config, final = results["config"], results["final"]["class_incremental"]
    heading = (
        f"{config['dataset']}, method {config['method']}, seed {config['seed']}\n"
        f"Accuracy in percent, clean/PGD-20 at L∞ ε = {_eps_text(final['eps'])}, "
        f"on {final['images']:,} {results['split']} images"
    )
    tasks = "\n".join(
        f"Task {number}: " + ", ".join(str(name).replace("\n", r"\n") for name in classes)
        for number, classes in enumerate(results["tasks"], start=1)
    )
    sections = [
        f"{name.capitalize()}: the model chooses among {_CHOICES[protocol]}\n"
        f"{_matrix(results['stages'], protocol)}\n\n{_summary(results['final'][protocol])}"
        for protocol, name in PROTOCOL_NAMES.items()
    ]
    return printable("\n\n".join([heading, tasks, *sections]))


def stage_line(stage: Figures, eps: float) -> str:
    scores = ", ".join(
        f"{name} {_pair(stage[protocol]['all'])}" for protocol, name in PROTOCOL_NAMES.items()
    )
    return (
        f"After task {stage['tasks_learned']}: {scores} "
        f"(clean/PGD-20, ε = {_eps_text(eps)}, {stage['task_aware']['all']['images']:,} images)"
    )


def _matrix(stages: Sequence[Figures], protocol: str) -> str:
    count = stages[-1]["tasks_learned"]
    fits = count <= _MOST_TASK_COLUMNS
    columns = [f"Task {n + 1}" for n in range(count)] if fits else ["Task 1", "Newest"]
    rows = [["After task", *columns, "All"]]
    for stage in stages:
        cells = [_pair(score) for score in stage[protocol]["tasks"]]
        cells = cells + ["-"] * (count - len(cells)) if fits else [cells[0], cells[-1]]
        rows.append([str(stage["tasks_learned"]), *cells, _pair(stage[protocol]["all"])])
    return _align(rows)


def _summary(final: Figures) -> str:
    named = {"Final, all images": final} | {name: final[key] for key, name in METRIC_NAMES.items()}
    rows = [["", "Clean", "95% interval", "PGD-20", "95% interval"]]
    rows += [
        [name, *_with_interval(figures, "clean"), *_with_interval(figures, "pgd20")]
        for name, figures in named.items()
        if figures
    ]
    return _align(rows)


def _with_interval(figures: Figures, key: str) -> tuple[str, str]:
    low, high = figures[f"{key}_interval"]
    return f"{figures[key]:z.1f}", f"{low:z.1f} to {high:z.1f}"


def _pair(score: Figures) -> str:
    return f"{score['clean']:.1f}/{score['pgd20']:.1f}"


def _eps_text(eps: float) -> str:
    levels = round(eps * 255, 6)
    return f"{levels:g}/255" if levels.is_integer() and levels else f"{eps:g}"


def _align(rows: Sequence[Sequence[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([label.ljust(first), *map(str.rjust, cells, widths)]) for label, *cells in rows
    )
