"""The tables of one evaluation: the protocols, the classes, where attacks lead, and the audit."""

from collections.abc import Sequence

from derpll.errors import printable
from derpll.reporting.tables import Table
from derpll.reporting.wording import (
    PROTOCOL_NAMES,
    Figures,
    attack_text,
    count_text,
    eps_text,
    estimate_text,
    figure_names,
    threat_text,
)

_MOST_PAIRS = 10
_CHECKS = {
    "random_outputs": ("Random outputs", "the same image gets other logits each time"),
    "zero_gradients": ("Zero gradients", "the cross-entropy has no gradient at the image"),
    "accuracy_at_huge_eps": ("Accuracy at a huge ε", "withstands PGD-20 with any change allowed"),
    "one_step_beats_many": ("One step beats many", "falls to one step, but not to PGD-20"),
    "transfer_beats_white_box": (
        "Transfer beats white-box",
        "falls only to another network's attack",
    ),
    "black_box_beats_white_box": ("Black-box beats white-box", "falls only without its gradient"),
}


def evaluation_text(figures: Figures) -> str:
    heading = f"{evaluation_heading(figures)}\nAccuracy in percent (95% interval), clean and under "
    parts = [
        heading + evaluation_conditions(figures),
        *(table.text() for table in evaluation_tables(figures)),
        "\n".join(evaluation_notes(figures)),
    ]
    return printable("\n\n".join(parts))


def evaluation_heading(figures: Figures) -> str:
    whose = f"Version {figures['version']}" if figures["version"] else "A network"
    return f"{whose}, seed {figures['seed']}"


def evaluation_conditions(figures: Figures) -> str:
    count, whole = figures[protocols_of(figures)[0]]["images"], figures["subset_of"]
    images = f"a stratified {count:,} of the {whole:,}" if whole else f"{count:,}"
    attack = attack_text(figures["attack"])
    return f"{attack} at {threat_text(figures)}, on {images} {figures['split']} images"


def protocols_of(figures: Figures) -> list[str]:
    return [protocol for protocol in PROTOCOL_NAMES if protocol in figures]


def evaluation_tables(figures: Figures) -> list[Table]:
    named = [(PROTOCOL_NAMES[key].capitalize(), figures[key]) for key in protocols_of(figures)]
    tables = [_scores("protocols", "All classes", "Protocol", named, figures["attack"])]
    if len(figures["curve"]) > 1:
        tables.append(_curve(figures))
    tables += detail_tables(figures)
    return [*tables, _audit(figures["audit"])] if figures["audit"] else tables


def detail_tables(figures: Figures) -> list[Table]:
    protocol, attack = protocols_of(figures)[0], figures["attack"]
    name = PROTOCOL_NAMES[protocol].capitalize()
    classes = [(str(row["class"]), row[protocol]) for row in figures["classes"]]
    tables = [_scores("classes", f"{name}, for each class", "Class", classes, attack)]
    if pairs := figures[protocol]["destinations"]["pairs"][:_MOST_PAIRS]:
        rows = [[str(each["from"]), str(each["to"]), f"{each['images']:,}"] for each in pairs]
        title = f"{name}: where {attack_text(attack)} most often sends images"
        tables.append(Table("destinations", title, [["From", "To", "Images"], *rows], labels=2))
    return tables


def evaluation_notes(figures: Figures) -> list[str]:
    notes = [*figures.get("cautions", ())]
    for protocol in protocols_of(figures):
        name, own = PROTOCOL_NAMES[protocol].capitalize(), figures[protocol]
        worst, sent = own["worst_class"], own["destinations"]
        notes.append(
            f"{name}: no class is less robust than {worst['class']!r}, at "
            f"{estimate_text(worst, 'robust')}. Attacks: {', '.join(own['members'])}."
        )
        if across := sent["to_newer_task"] + sent["to_older_task"]:
            notes.append(
                f"Of the {across + sent['within_task']:,} images that the attack turned, "
                f"{sent['to_newer_task']:,} went to a newer task's class, "
                f"{sent['to_older_task']:,} to an older one's, and {sent['within_task']:,} stayed "
                "in their task."
            )
    return notes


def audit_failure(audit: Figures) -> str:
    found = ", ".join(_CHECKS[name][0].lower() for name in audit["findings"])
    return f"The audit found signs of masked gradients, so the figures may be too high: {found}."


def _scores(
    name: str, title: str, heading: str, named: Sequence[tuple[str, Figures | None]], attack: str
) -> Table:
    columns = figure_names(attack)
    rows = [
        [label, count_text(score), *(estimate_text(score, key) for key in columns)]
        for label, score in named
    ]
    return Table(name, title, [[heading, "Images", *columns.values()], *rows])


def _curve(figures: Figures) -> Table:
    names = {key: name for key, name in figure_names(figures["attack"]).items() if key != "clean"}
    columns = [(protocol, key) for protocol in protocols_of(figures) for key in names]
    header = [f"{PROTOCOL_NAMES[protocol].capitalize()} {names[key]}" for protocol, key in columns]
    rows = [
        [
            eps_text(point["eps"]),
            *(estimate_text(point[protocol], key) for protocol, key in columns),
        ]
        for point in figures["curve"]
    ]
    return Table("against-eps", "At each ε", [["ε", *header], *rows])


def _audit(audit: Figures) -> Table:
    rows = [
        [
            *_CHECKS[name],
            "FOUND" if name in audit["findings"] else "no",
            f"{each['images']} of {each['of']}",
        ]
        for name, each in audit["checks"].items()
    ]
    title = f"Audit for masked gradients, on {audit['images']:,} images"
    return Table("audit", title, [["Check", "Its sign", "Finding", "Images"], *rows], labels=3)
