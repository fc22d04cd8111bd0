"""The tables of one run, laid out like the paper's Table 1."""

from collections.abc import Sequence

from derpll.errors import printable
from derpll.reporting.tables import Table
from derpll.reporting.wording import (
    FIGURE_NAMES,
    METRIC_NAMES,
    PROTOCOL_NAMES,
    Figures,
    all_conditions,
    attack_text,
    conditions,
    estimate_text,
    interval_text,
    pair,
    threat_text,
)

_CHOICES = {"class_incremental": "all classes so far", "task_aware": "the task's own classes"}
_MOST_TASK_COLUMNS = 10


def results_text(results: Figures) -> str:
    measured = conditions(final_measurement(results))
    heading = f"{run_heading(results)}\nAccuracy in percent, clean/{measured}"
    tables = [table.text() for table in run_tables(results)]
    return printable("\n\n".join([heading, "\n".join(task_lines(results)), *tables]))


def run_heading(results: Figures) -> str:
    config = results["config"]
    return f"{config['dataset']}, method {config['method']}, seed {config['seed']}"


def run_conditions(results: Figures) -> str:
    return all_conditions(final_measurement(results))


def final_measurement(results: Figures) -> Figures:
    return results["final"]["class_incremental"] | {"split": results["split"]}


def task_lines(results: Figures) -> list[str]:
    return [
        f"Task {number}: " + ", ".join(str(name).replace("\n", r"\n") for name in classes)
        for number, classes in enumerate(results["tasks"], start=1)
    ]


def run_tables(results: Figures) -> list[Table]:
    tables = []
    for protocol, name in PROTOCOL_NAMES.items():
        title = f"{name.capitalize()}: the model chooses among {_CHOICES[protocol]}"
        summary = _summary(results["final"][protocol])
        tables.append(Table(f"{name}-matrix", title, matrix(results["stages"], protocol)))
        tables.append(Table(f"{name}-summary", f"{name.capitalize()}, in summary", summary))
    return [*tables, _robust(results)]


def stage_line(stage: Figures, threat: Figures) -> str:
    scores = ", ".join(
        f"{name} {pair(stage[protocol]['all'])}" for protocol, name in PROTOCOL_NAMES.items()
    )
    return (
        f"After task {stage['tasks_learned']}: {scores} "
        f"(clean/PGD-20, {threat_text(threat)}, {stage['task_aware']['all']['images']:,} images)"
    )


def matrix(stages: Sequence[Figures], protocol: str) -> list[list[str]]:
    count = stages[-1]["tasks_learned"]
    fits = count <= _MOST_TASK_COLUMNS
    columns = [f"Task {n + 1}" for n in range(count)] if fits else ["Task 1", "Newest"]
    rows = [["After task", *columns, "All"]]
    for stage in stages:
        cells = [pair(score) for score in stage[protocol]["tasks"]]
        cells = cells + ["-"] * (count - len(cells)) if fits else [cells[0], cells[-1]]
        rows.append([str(stage["tasks_learned"]), *cells, pair(stage[protocol]["all"])])
    return rows


def _robust(results: Figures) -> Table:
    rows = [["Protocol", "Images", "Robust (95% interval)"]]
    for protocol, name in PROTOCOL_NAMES.items():
        final = results["final"][protocol]
        rows.append(
            [name.capitalize(), f"{final['robust_images']:,}", estimate_text(final, "robust")]
        )
    attack = attack_text(final["robust_attack"])
    title = f"Final robust accuracy, under {attack} at {threat_text(final)}"
    return Table("robust", title, rows)


def _summary(final: Figures) -> list[list[str]]:
    named = {"Final, all images": final} | {name: final[key] for key, name in METRIC_NAMES.items()}
    rows = [["", *(text for name in FIGURE_NAMES.values() for text in (name, "95% interval"))]]
    for name, figures in named.items():
        if figures:
            rows.append([name])
            for key in FIGURE_NAMES:
                rows[-1] += f"{figures[key]:z.1f}", interval_text(figures[f"{key}_interval"])
    return rows
