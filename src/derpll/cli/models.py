"""The commands that teach, use and look after a model directory."""

import json
import sys
from collections.abc import Mapping
from typing import Annotated, Any, Unpack

from cyclopts import Parameter

import derpll
from derpll.cli.flags import Backbone, Config, Device, Json, LearnFlags, Quiet, SkipUnreadable
from derpll.errors import FAILED, InputError, UpdateRefused, printable

_Directory = Annotated[str, Parameter(name="DIR", help="The model's directory.")]
_FORMS = "A folder with a subfolder for each class, a CSV of paths and labels, an .npz or Parquet."


def learn(
    directory: _Directory,
    images: Annotated[str, Parameter(help=_FORMS)],
    /,
    *,
    config: Config = None,
    as_json: Json = False,
    quiet: Quiet = False,
    **flags: Unpack[LearnFlags],
) -> None:
    """Teach the model in DIR the classes in IMAGES. The first call creates it.

    The first call fixes the image size, the backbone and ε.
    Later calls need no flags: the model remembers them.
    To continue an interrupted update, give the same command again.
    """
    from derpll.reporting.updates import update_text

    try:
        update = derpll.learn(directory, images, config=config, quiet=quiet, **flags)
    except UpdateRefused as error:
        _show(error.report, update_text(error.report), as_json)
        raise
    _show(update, update_text(update), as_json)


def evaluate(
    directory: _Directory,
    images: Annotated[
        str | None, Parameter(help=f"{_FORMS} Default: the held-out images, or a run's test set.")
    ] = None,
    /,
    *,
    attack: Annotated[
        str, Parameter(metavar="NAME", help="pgd, strong or autoattack. Default: strong.")
    ] = "strong",
    eps: Annotated[
        str | None,
        Parameter(metavar="LIST", help="The radius, or several with commas. Default: the model's."),
    ] = None,
    norm: Annotated[
        str | None, Parameter(metavar="NAME", help="linf or l2. Default: the model's.")
    ] = None,
    subset: Annotated[
        str, Parameter(metavar="N", help="Score only N images, drawn by class. Default: all.")
    ] = "all",
    audit: Annotated[
        bool, Parameter(help="Look for masked gradients, and exit with 1 if there are signs.")
    ] = False,
    out: Annotated[
        str | None, Parameter(metavar="DIR", help="A new folder for the result and the progress.")
    ] = None,
    save_adversarial: Annotated[
        bool, Parameter(help="Save the clean and the adversarial images in --out, too.")
    ] = False,
    seed: Annotated[
        str | None, Parameter(metavar="N", help="Seeds the attack. Default: the model's.")
    ] = None,
    data_dir: Annotated[
        str | None, Parameter(metavar="DIR", help="Where a run's data set is, if it has moved.")
    ] = None,
    precision: Annotated[
        str, Parameter(metavar="NAME", help="auto, bf16, fp16, tuned32 or fp32, for the search.")
    ] = "auto",
    skip_unreadable: SkipUnreadable = False,
    backbone: Backbone = None,
    device: Device = "auto",
    as_json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Score the model, clean and under attack, in all and for each class.

    To continue an interrupted evaluation, give the same command again.
    """
    from derpll.reporting.evaluations import audit_failure, evaluation_text

    scores = derpll.evaluate(
        directory,
        images,
        attack=attack,
        eps=eps,
        norm=norm,
        subset=subset,
        audit=audit,
        out=out,
        save_adversarial=save_adversarial,
        seed=seed,
        data_dir=data_dir,
        precision=precision,
        skip_unreadable=skip_unreadable,
        backbone=backbone,
        device=device,
        quiet=quiet,
    )
    _show(scores, evaluation_text(scores), as_json)
    if audit and scores["audit"]["findings"]:
        print(f"derpll: {audit_failure(scores['audit'])}", file=sys.stderr)
        sys.exit(FAILED)


def predict(
    directory: _Directory,
    /,
    *files: Annotated[str, Parameter(help="Image files, or folders to search for them.")],
    as_csv: Annotated[bool, Parameter(name="--csv", help="Print CSV, not a table.")] = False,
    as_json: Json = False,
    skip_unreadable: SkipUnreadable = False,
    backbone: Backbone = None,
    device: Device = "auto",
) -> None:
    """Name the class of each image, with its probability."""
    if not files:
        raise InputError("Name the images after the model: derpll predict DIR FILES.")
    if as_csv and as_json:
        raise InputError("Give either --csv or --json.")
    from derpll.reporting.predictions import csv_lines, json_lines, table_lines
    from derpll.runtime import Runtime

    model = derpll.load(directory, backbone=backbone).to(Runtime.select(device).device)
    answers = derpll.predict(model, files, skip_unreadable=skip_unreadable)
    if as_json or as_csv:
        sys.stdout.writelines(json_lines(answers) if as_json else csv_lines(answers))
    else:
        sys.stdout.writelines(table_lines(answers, model.classes))


def export(
    directory: _Directory,
    file: Annotated[str, Parameter(help="The .onnx file to write.")],
    /,
    *,
    backbone: Backbone = None,
    as_json: Json = False,
) -> None:
    """Write the model as ONNX, and check it against onnxruntime."""
    about = derpll.export(directory, file, backbone=backbone)
    size = about["preprocessing"]
    text = (
        f"Wrote {about['file']}: {size['colour']} images of {size['height']} x {size['width']} in "
        f"[0, 1] go in, and {len(about['classes']):,} logits come out. onnxruntime agrees with "
        f"PyTorch to within {about['largest_difference']:.1e}."
    )
    _show(about, text, as_json)


def info(directory: _Directory, /, *, as_json: Json = False) -> None:
    """Show the model's classes and versions, and how many of your images it holds."""
    from derpll.reporting.updates import info_text

    about = derpll.info(directory)
    _show(about, info_text(about), as_json)


def rollback(
    directory: _Directory,
    /,
    *,
    to: Annotated[
        str | None, Parameter(metavar="N", help="Any kept version. Default: the previous one.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Return to the previous version."""
    about = derpll.rollback(directory, to=to)
    text = f"Version {about['version']} is in use, with {len(about['classes']):,} classes."
    if (newest := about["versions"][-1]["version"]) > about["version"]:
        text += (
            " Later versions and their images are kept only until the next `derpll learn`: "
            f"`--to {newest}` returns to the newest."
        )
    _show(about, text, as_json)


def forget(
    directory: _Directory,
    name: Annotated[str, Parameter(name="CLASS", help="The class's name.")],
    /,
    *,
    as_json: Json = False,
) -> None:
    """Remove a class's output and its stored images from every kept version."""
    about = derpll.forget(directory, name)
    text = (
        f"Removed the output for {about['forgotten']['class']!r} and its "
        f"{about['forgotten']['images']:,} stored images from every kept version. The weights are "
        "not unlearned: they keep what they learned from those images."
    )
    if len(about["classes"]) == 1:
        text += " One class is left, which is the answer to every image until another is learned."
    _show(about, text, as_json)


def _show(content: Mapping[str, Any], text: str, as_json: bool) -> None:
    print(json.dumps(content, indent=2) if as_json else printable(text))
