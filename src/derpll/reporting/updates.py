"""What `learn` and `info` print, and the tables of a model's history."""

from dataclasses import replace

from derpll.config.settings import IMAGES, MEMORY_LIMITS
from derpll.errors import printable, some
from derpll.reporting.tables import Table
from derpll.reporting.wording import (
    Figures,
    attack_text,
    count_text,
    estimate_text,
    figure_names,
    interval_text,
    strongest,
    threat_text,
)


def update_text(update: Figures) -> str:
    number, in_use = update["version"], update["in_use"]
    fate = "was refused" if number > in_use else "made this update"
    parts = [
        ("" if number == in_use else f"Version {number} {fate}. ") + f"Version {in_use} is in use."
    ]
    if update["all"] is None:
        parts.append(
            "No figures: nothing is held out. That needs five images of a class, and either "
            "--holdout above 0 or a memory with room for four raw images of each."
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
    names = figure_names(update["attack"])
    shown = {key: names[key] for key in ("clean", strongest(update["attack"]))}
    header = [f"{figure} {moment}" for figure in shown.values() for moment in moments]
    rows = [["Class", "Trained on", "Held out", *(header if old else shown.values())]]
    for name, row in (*named, *pooled, ("All classes", {"after": update["all"]})):
        cells = [estimate_text(row.get(moment), key) for key in shown for moment in moments]
        trained = f"{row['trained']:,}" if "trained" in row else ""
        rows.append([name, trained, count_text(row["after"]), *cells])
    title = (
        f"Class-incremental accuracy in percent (95% interval), clean and under {_under(update)}, "
        f"on {count_text(update['all'])} held-out images"
    )
    return Table(f"version-{update['version']}", title, rows)


def drop_sentence(update: Figures) -> str:
    old, robust = update["old_classes"], strongest(update["attack"])

    def points(key: str) -> str:
        return f"{old[key]:z.1f} ({interval_text(old[f'{key}_interval'])})"

    gain = " A drop below 0 is a gain." if min(old["drop"], old["forgotten"]) < 0 else ""
    return (
        f"On the old classes' {old['after']['images']:,} held-out images, class-incremental "
        f"accuracy under {_under(update)} went from {old['before'][robust]:.1f} to "
        f"{old['after'][robust]:.1f}.\nThe drop in points, with its paired 95% interval, is "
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
        f"{threat_text(recipe)}."
    )


def images_table(info: Figures) -> Table:
    images = info["images"]
    rows = [["Class", "Task", "Remembered", "Held out", "Bytes"]]
    for row in images["classes"]:
        name = str(row["class"]) + ("" if row["class"] in info["classes"] else " (rolled back)")
        counts = (row[key] for key in ("task", "remembered", "held_out", "bytes"))
        rows.append([name, *(f"{count:,}" for count in counts)])
    title = (
        f"The directory holds {images['total']:,} of your images, in all its versions together: "
        f"{images['remembered']:,} remembered and {images['held_out']:,} held out, in "
        f"{images['bytes']:,} bytes. The limit is {limits_text(info['limits'])}."
    )
    return Table("images", title, rows)


def limits_text(limits: Figures) -> str:
    return ", and ".join(
        f"{_amount_text(limit, name)} {'in all' if 'total' in name else 'for each class'}"
        for name in MEMORY_LIMITS
        if (limit := limits[name])
    )


def _amount_text(limit: int | str, name: str) -> str:
    if isinstance(limit, str):
        return f"the bytes of {int(limit.removesuffix(IMAGES)):,} raw images"
    return f"{limit:,} {'bytes' if name.endswith('bytes') else 'images'}"


def versions_table(info: Figures) -> Table:
    rows = [["Version", "Date (UTC)", "State", "Classes", "Held out", "Clean/robust", "Attack"]]
    for version in info["versions"]:
        state = "kept" if version["kept"] else "deleted"
        score, figures = (update := version["update"] or {}).get("all"), ["-", "-"]
        if score:
            robust = strongest(update["attack"])
            figures = [
                f"{score['clean']:.1f}/{score[robust]:.1f}",
                figure_names(update["attack"])[robust],
            ]
        rows.append(
            [
                str(version["version"]),
                (version["date"] or "-")[:16].replace("T", " "),
                "in use" if version["version"] == info["version"] else state,
                f"{version['classes']:,}",
                count_text(score),
                *figures,
            ]
        )
    threat = threat_text(info["recipe"])
    title = f"Versions, with their class-incremental accuracy when they were made ({threat})"
    return Table("versions", title, rows, labels=3)


def history_conditions(info: Figures) -> str:
    attacks = dict.fromkeys(attack_text(update["attack"]) for update in scored_updates(info))
    under = f"{' or '.join(attacks) or 'attack'} at {threat_text(info['recipe'])}"
    return f"{under}, on each version's held-out images"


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
    return f"{attack_text(update['attack'])} at {threat_text(update)}"
