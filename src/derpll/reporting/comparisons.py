"""The tables of a comparison."""

from derpll.config.settings import MEMORY_LIMITS
from derpll.errors import printable
from derpll.reporting.paper import paper_tables
from derpll.reporting.runs import matrix
from derpll.reporting.tables import Table
from derpll.reporting.wording import (
    PROTOCOL_NAMES,
    Figures,
    all_conditions,
    figure_names,
    final_attack,
    interval_text,
    label,
    value_text,
)


def comparison_text(summary: Figures) -> str:
    parts = []
    if summary["rows"]:
        parts.append(
            f"{comparison_heading(summary)}\nAccuracy in percent, clean and under "
            + all_conditions(*summary["rows"])
        )
        parts += [table.text() for table in comparison_tables(summary)]
    return printable("\n\n".join(parts + failures(summary)))


def comparison_heading(summary: Figures) -> str:
    shared = ("dataset", "preset", "method", "selector", "backbone", *MEMORY_LIMITS, "epochs")
    config = summary["config"]
    return label({name: config[name] for name in shared if config.get(name) is not None})


def failures(summary: Figures) -> list[str]:
    return [
        f"Failed: {label(cell['settings'] | {'seed': cell['seed']})}. {cell['error']}"
        for cell in summary["cells"]
        if cell["error"]
    ]


def comparison_tables(summary: Figures) -> list[Table]:
    tables = paper_tables(summary) if summary.get("experiment") == "table1" else []
    names = figure_names(final_attack(*summary["rows"]))
    tables.append(_means(summary, names))
    for setting in summary["axes"]:
        if pairs := [pair for pair in summary["differences"] if pair["setting"] == setting]:
            tables += [_differences(setting, pairs, protocol, names) for protocol in PROTOCOL_NAMES]
    return tables


def mean_matrices(summary: Figures) -> list[Table]:
    return [
        Table(
            f"{name}-matrix-{number}",
            f"{name.capitalize()}, {label(row['settings'] | {'seeds': row['seeds']})}: the mean",
            matrix(row["stages"], protocol),
        )
        for number, row in enumerate(summary["rows"], start=1)
        for protocol, name in PROTOCOL_NAMES.items()
    ]


def _means(summary: Figures, names: dict[str, str]) -> Table:
    axes = list(summary["axes"])
    columns = [(protocol, figure) for protocol in PROTOCOL_NAMES for figure in names]
    header = [
        f"{PROTOCOL_NAMES[protocol].capitalize()} clean" if figure == "clean" else names[figure]
        for protocol, figure in columns
    ]
    rows = [
        [
            *(value_text(*item) for item in row["settings"].items()),
            str(len(row["seeds"])),
            *(_mean_text(row[protocol][figure]) for protocol, figure in columns),
        ]
        for row in summary["rows"]
    ]
    title = "After the last task: the mean ± the standard deviation over seeds"
    return Table("means", title, [[*axes, "Seeds", *header], *rows], len(axes))


def _differences(setting: str, pairs: list[Figures], protocol: str, names: dict[str, str]) -> Table:
    held = list(pairs[0]["settings"])
    header = (text for name in names.values() for text in (name, "95% interval"))
    rows = [[setting, "minus", *held, "Seeds", *header]]
    for pair in pairs:
        rows.append([value_text(setting, pair[side]) for side in ("value", "baseline")])
        rows[-1] += [
            *(value_text(*item) for item in pair["settings"].items()),
            str(len(pair["seeds"])),
        ]
        for figures in map(pair[protocol].get, names):
            rows[-1] += f"{figures['mean']:+z.1f}", interval_text(figures["interval"])
    name = PROTOCOL_NAMES[protocol]
    title = f"{name.capitalize()}: differences in points, paired by seed"
    return Table(f"{name}-differences-{setting.replace('_', '-')}", title, rows, 2 + len(held))


def _mean_text(figures: Figures) -> str:
    return f"{figures['mean']:.1f}" + ("" if figures["sd"] is None else f" ± {figures['sd']:.1f}")
