"""Our Table 1, beside that of the paper (Jia, Zhang, Song, Liu and Hero; arXiv 2303.04183)."""

from statistics import fmean

from derpll.reporting.runs import matrix
from derpll.reporting.tables import Table
from derpll.reporting.wording import PROTOCOL_NAMES, Figures, value_text

# Clean and PGD-20 accuracy on each task so far, after tasks 2 to 5.
PUBLISHED = {
    "random": [
        [(83.20, 65.30), (95.75, 83.10)],
        [(80.80, 62.85), (93.35, 79.30), (94.10, 84.90)],
        [(75.85, 59.90), (82.80, 63.10), (89.40, 76.65), (75.90, 62.70)],
        [(71.85, 55.00), (77.60, 60.10), (84.40, 72.05), (74.60, 55.60), (74.85, 60.90)],
    ],
    "influence": [
        [(84.40, 66.00), (97.00, 83.75)],
        [(81.75, 62.95), (94.50, 79.35), (94.95, 84.95)],
        [(76.20, 61.35), (83.30, 63.30), (89.90, 78.80), (76.15, 63.20)],
        [(73.05, 55.40), (79.15, 61.65), (85.40, 72.35), (75.35, 56.10), (76.60, 62.20)],
    ],
    "bilevel-paper": [
        [(85.05, 66.25), (97.55, 87.20)],
        [(82.05, 64.50), (94.85, 79.40), (95.10, 86.00)],
        [(76.85, 61.55), (87.90, 69.60), (89.94, 81.60), (77.00, 63.25)],
        [(74.10, 58.20), (84.35, 63.70), (87.75, 75.35), (76.40, 56.80), (78.20, 64.50)],
    ],
}


def paper_tables(summary: Figures) -> list[Table]:
    """Under each protocol. The paper's rows join the task-aware ones, if the stream is its own."""
    config = summary["config"]
    if len({len(row["stages"]) for row in summary["rows"]}) != 1 or "num_tasks" not in config:
        return []
    is_comparable = (config.get("dataset"), len(summary["rows"][0]["stages"])) == ("cifar10", 5)
    tables = []
    for protocol, name in PROTOCOL_NAMES.items():
        lines = []
        for row in summary["rows"]:
            settings = row["settings"] or {"selector": config["selector"]}
            whose = ", ".join(value_text(*item) for item in settings.items())
            header, *ours = matrix(row["stages"], protocol)
            lines += [[stage, whose, "ours", *cells] for stage, *cells in ours if stage != "1"]
            selector = (config | settings)["selector"]
            if protocol == "task_aware" and is_comparable and selector in PUBLISHED:
                _, *theirs = matrix(list(map(_stage, PUBLISHED[selector])), protocol)
                lines += [[stage, whose, "paper", *cells] for stage, *cells in theirs]
        lines.sort(key=lambda line: int(line[0]))
        title = f"Table 1, {name}, clean/PGD-20. Ours is the mean over seeds"
        title += f", under the preset {config['preset']}." if "preset" in config else "."
        if protocol == "task_aware" and not is_comparable:
            title += " The paper's rows are left out: they are for CIFAR-10 in five tasks."
        rows = [[header[0], "Selector", "Source", *header[1:]], *lines]
        tables.append(Table(f"table1-{name}", title, rows, labels=3))
    return tables


def _stage(scores: list[tuple[float, float]]) -> Figures:
    mean = tuple(map(fmean, zip(*scores, strict=True)))
    pooled, *tasks = ({"clean": clean, "pgd20": robust} for clean, robust in (mean, *scores))
    return {"tasks_learned": len(tasks), "task_aware": {"all": pooled, "tasks": tasks}}
