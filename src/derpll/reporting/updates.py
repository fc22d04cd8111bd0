"""What `learn`, `evaluate` and `info` print, and the tables of a model's history."""

from collections.abc import Sequence
from dataclasses import replace

from derpll.errors import printable, some
from derpll.reporting.tables import Table
from derpll.reporting.wording import (
    FIGURE_NAMES,
    PROTOCOL_NAMES,
    Figures,
    conditions,
    eps_text,
    interval_text,
    pair,
)


def update_text(update: Figures) -> str:
    number, in_use = update["version"], update["in_use"]
    fate = "was refused" if number > in_use else "made this update"
    parts = [
        ("" if number == in_use else f"Version {number} {fate}. ") + f"Version {in_use} is in use."
    ]
    if update["all"] is None:
        parts.append(
            "No figures: nothing is held out. That needs five images of a class, and --holdout."
        )
    else:
        parts.append(update_table(update).text())
    if update["old_classes"] and update["accepted"]:
        parts.append(drop_sentence(update))
    return "\n\n".join(parts)


def update_table(update: Figures) -> Table:
    old = update["old_classes"]
    moments = ("before", "after") if old else ("after",)
    named = [
        (str(row["class"]) + (" (new)" if old and row["new"] else ""), row)
        for row in update["classes"]
    ]
    pooled = [("All old classes", old)] if old else []
    header = [f"{figure} {moment}" for figure in FIGURE_NAMES.values() for moment in moments]
    rows = [["Class", "Trained on", "Held out", *(header if old else FIGURE_NAMES.values())]]
    for name, row in (*named, *pooled, ("All classes", {"after": update["all"]})):
        cells = [_estimate(row.get(moment), key) for key in FIGURE_NAMES for moment in moments]
        trained = f"{row['trained']:,}" if "trained" in row else ""
        rows.append([name, trained, _count(row["after"]), *cells])
    title = (
        f"Class-incremental accuracy in percent (95% interval), clean and under {_under(update)}"
    )
    return Table(f"version-{update['version']}", title, rows)


def drop_sentence(update: Figures) -> str:
    old = update["old_classes"]

    def points(key: str) -> str:
        return f"{old[key]:z.1f} ({interval_text(old[f'{key}_interval'])})"

    gain = " A drop below 0 is a gain." if min(old["drop"], old["forgotten"]) < 0 else ""
    return (
        f"On the old classes' {old['after']['images']:,} held-out images, class-incremental PGD-20 "
        f"accuracy at ε = {eps_text(update['eps'])} went from {old['before']['pgd20']:.1f} to "
        f"{old['after']['pgd20']:.1f}.\nThe drop in points, with its paired 95% interval, is "
        f"{points('drop')}: {points('forgotten')} forgotten among the old classes, and "
        f"{points('taken_by_new_classes')} taken by the new ones.{gain}"
    )


def refusal(update: Figures) -> str:
    cause = f"the old classes fell by more than --max-drop {update['max_drop']:g}"
    if update["version"] <= update["in_use"]:
        return (
            f"Version {update['version']} was accepted earlier, but {cause}.\n"
            f"{drop_sentence(update)}\n`derpll rollback` returns to an earlier version."
        )
    return (
        f"The update is refused, and version {update['in_use']} stays in use: {cause}.\n"
        f"{drop_sentence(update)}\nAdd images of the old classes, or give the same command with a "
        "higher --max-drop, which needs no new training."
    )


def scores_text(scores: Figures) -> str:
    def table(title: str, heading: str, named: Sequence[tuple[str, Figures | None]]) -> str:
        rows = [
            [name, _count(score), *(_estimate(score, key) for key in FIGURE_NAMES)]
            for name, score in named
        ]
        return Table("", title, [[heading, "Images", *FIGURE_NAMES.values()], *rows]).text()

    measured = conditions(scores["class_incremental"] | {k: scores[k] for k in ("eps", "split")})
    classes = [(str(row["class"]), row["class_incremental"]) for row in scores["classes"]]
    protocols = [(name.capitalize(), scores[key]) for key, name in PROTOCOL_NAMES.items()]
    title = f"Version {scores['version']}: accuracy in percent (95% interval), clean and under"
    return "\n\n".join(
        [
            table(f"{title} {measured}", "Protocol", protocols),
            table("Class-incremental, for each class", "Class", classes),
        ]
    )


def info_text(info: Figures) -> str:
    parts = [model_heading(info), images_table(info).text(), versions_table(info).text()]
    if files := info["unlisted_files"]:
        parts.append(
            f"An update is being saved, or was cut short. Its files may hold more images, and the "
            f"next change removes them: {some(files)}."
        )
    return printable("\n\n".join(parts))


def model_heading(info: Figures) -> str:
    recipe = info["recipe"]
    return (
        f"Version {info['version']} is in use: {len(info['classes']):,} classes, backbone "
        f"{recipe['backbone']}, images of {' x '.join(map(str, info['image_shape']))}, "
        f"L∞ ε = {eps_text(recipe['eps'])}."
    )


def images_table(info: Figures) -> Table:
    images = info["images"]
    rows = [["Class", "Task", "Remembered", "Held out"]]
    for row in images["classes"]:
        name = str(row["class"]) + ("" if row["class"] in info["classes"] else " (rolled back)")
        rows.append([name, *(f"{row[key]:,}" for key in ("task", "remembered", "held_out"))])
    title = (
        f"The directory holds {images['total']:,} of your images, in all its versions together: "
        f"{images['remembered']:,} remembered and {images['held_out']:,} held out. The limit is "
        f"{info['limits']['memory']:,} for each class."
    )
    return Table("images", title, rows)


def versions_table(info: Figures) -> Table:
    rows = [["Version", "Date (UTC)", "State", "Classes", "Held out", "Clean/PGD-20"]]
    for version in info["versions"]:
        state = "kept" if version["kept"] else "deleted"
        score = (version["update"] or {}).get("all")
        rows.append(
            [
                str(version["version"]),
                (version["date"] or "-")[:16].replace("T", " "),
                "in use" if version["version"] == info["version"] else state,
                f"{version['classes']:,}",
                _count(score),
                pair(score) if score else "-",
            ]
        )
    eps = eps_text(info["recipe"]["eps"])
    title = f"Versions, with their class-incremental accuracy when they were made (L∞ ε = {eps})"
    return Table("versions", title, rows, labels=3)


def history_conditions(info: Figures) -> str:
    return f"PGD-20 at L∞ ε = {eps_text(info['recipe']['eps'])}, on each version's held-out images"


def history_notes(info: Figures) -> list[str]:
    updates = [update for update in scored_updates(info) if update["old_classes"]]
    return [f"Version {update['version']}: {drop_sentence(update)}" for update in updates]


def history_tables(info: Figures) -> list[Table]:
    updates = [
        replace(table := update_table(update), title=f"Version {update['version']}. {table.title}")
        for update in reversed(scored_updates(info))
    ]
    return [versions_table(info), *updates, images_table(info)]


def scored_updates(info: Figures) -> list[Figures]:
    updates = (version["update"] for version in info["versions"])
    return [update for update in updates if update and update["all"]]


def _under(update: Figures) -> str:
    return conditions(update["all"] | {"eps": update["eps"], "split": "held-out"})


def _count(score: Figures | None) -> str:
    return f"{score['images'] if score else 0:,}"


def _estimate(score: Figures | None, key: str) -> str:
    if score is None:
        return "-"
    low, high = score[f"{key}_interval"]
    return f"{score[key]:.1f} ({low:.0f}–{high:.0f})"
