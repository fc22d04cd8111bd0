"""Every setting, once: its type, its limits, its help, and its value under the `quick` preset."""

from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Le, Lt

SAMPLE_DATASET = "fashion-sample"
NAMED_DATASETS = ("cifar10", "cifar100", "mnist", "fashion-mnist", SAMPLE_DATASET)
TIMM = "timm/"
IMAGES = "images"
SWITCH = ""
"""The metavar of a flag that takes no value."""


def split_commas(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _setting(default: Any, metavar: str, help: str) -> Any:
    return field(default=default, metadata={"metavar": metavar, "help": help})


@dataclass(frozen=True)
class Selection:
    """How the bi-level and influence selectors work."""

    unroll_stages: Annotated[int, Ge(0)] = _setting(
        0, "N", "The backbone's last stages that the lower level trains, beside the head."
    )
    unroll_steps: Annotated[int, Ge(1)] = _setting(10, "N", "SGD steps of the lower level.")
    unroll_from: Literal["before", "after", "new"] = _setting(
        "new", "NAME", "The lower level's first weights: new, or from before or after the task."
    )
    selection_loss: Literal["clean", "adversarial"] = _setting(
        "clean", "NAME", "The images that both levels see: clean or adversarial."
    )
    selection_rounds: Annotated[int, Ge(1)] = _setting(
        50, "N", "Steps of the upper level. For influence, greedy rounds; 1 is a single pass."
    )
    selection_sample: Annotated[int, Ge(1)] = _setting(
        10_000, "N", "Images of the pool that one round looks at."
    )


@dataclass(frozen=True)
class MemoryLimits:
    """All that are set hold together. A size is in bytes, or is a count that ends in `IMAGES`."""

    memory: Annotated[int, Ge(1)] | None = _setting(100, "N", "Images remembered for each class.")
    memory_bytes: Annotated[int, Ge(1)] | str | None = _setting(
        None, "SIZE", "Bytes for each class, filled with compressed images: 300kB or 100images."
    )
    memory_total: Annotated[int, Ge(1)] | None = _setting(
        None, "N", "Images for all classes together, shared out again as classes arrive."
    )
    memory_total_bytes: Annotated[int, Ge(1)] | str | None = _setting(
        None, "SIZE", "Bytes for all classes together, shared out in the same way."
    )


MEMORY_LIMITS = tuple(limit.name for limit in fields(MemoryLimits))


@dataclass(frozen=True)
class Recipe(MemoryLimits, Selection):
    """How a task is learned."""

    method: str = _setting(
        "calibrated",
        "NAME",
        "calibrated, derpll, derpll-literal, flair, der++, finetune, replay, joint or "
        "module:function.",
    )
    selector: str = _setting(
        "bilevel",
        "NAME",
        "bilevel, kernel-herding, bilevel-paper, influence, herding, random or module:function.",
    )
    backbone: str = _setting(
        "small", "NAME", "small, wide, resnet18, timm/NAME or module:function."
    )
    eps: Annotated[float, Ge(0)] = _setting(
        8 / 255, "X", "The attacker's radius, for pixels in [0, 1]: 8/255 or 0.0314."
    )
    norm: Literal["linf", "l2"] = _setting(
        "linf", "NAME", "What the radius bounds: linf, or l2, for which eps is 0.5 unless given."
    )
    attack_steps: Annotated[int, Ge(1)] = _setting(
        1, "N", "PGD steps in training; 1 is the single-step mode."
    )
    attack_start: Literal["random", "previous"] = _setting(
        "random", "NAME", "Where that attack starts: at random, or from the previous perturbation."
    )
    guard: Annotated[int, Ge(0), Le(1024)] = _setting(
        64, "N", "Images on which training watches for catastrophic overfitting; 0 for never."
    )
    gamma: Annotated[float, Ge(0)] | None = _setting(
        None, "X", "Weight of the distillation term. Default: the method's own."
    )
    ramp: Annotated[float, Ge(0), Le(1)] = _setting(
        0.0, "X", "While the memory is empty, ε grows from 0 over this share of the epochs."
    )
    epochs: Annotated[int, Ge(1)] | None = _setting(12, "N", "Passes over each task.")
    steps: Annotated[int, Ge(1)] = _setting(
        2200, "N", "Where epochs is not set, a task takes about this many steps."
    )
    batch_size: Annotated[int, Ge(2)] = _setting(128, "N", "New images in a batch.")
    replay_size: Annotated[int, Ge(1)] | None = _setting(
        None, "N", "Remembered images in a batch. Default: 32, or more for a large limit in bytes."
    )
    optimizer: Literal["sgd", "adamw"] = _setting("sgd", "NAME", "sgd or adamw.")
    lr: Annotated[float, Gt(0)] = _setting(0.2, "X", "Peak learning rate.")
    weight_decay: Annotated[float, Ge(0)] = _setting(5e-4, "X", "The optimizer's weight decay.")
    averaging: Annotated[float, Ge(0), Le(1)] = _setting(
        0.25, "X", "Average the weights over about this share of a later task's steps; 0 for never."
    )
    first_averaging: Annotated[float, Ge(0), Le(1)] = _setting(
        0.0, "X", "The same in the first task, which needs it only if it is small."
    )
    augment: tuple[str, ...] | None = _setting(
        None,
        "LIST",
        "Any of crop, zoom, flip, paste and mix, or none. Default: those that suit the data.",
    )
    seed: Annotated[int, Ge(0), Le(2**63 - 1)] = _setting(0, "N", "Seeds every random choice.")


@dataclass(frozen=True)
class Machine:
    device: str = _setting("auto", "NAME", "auto, cpu, cuda, cuda:N or mps.")
    precision: str = _setting(
        "auto", "NAME", "auto; int8, bf16, fp16 or tuned32 (fp32, made faster); or plain fp32."
    )


@dataclass(frozen=True)
class Judging:
    attack: Literal["pgd", "strong", "autoattack"] = _setting(
        "strong", "NAME", "The attack behind the robust figure: pgd, strong or autoattack."
    )


@dataclass(frozen=True)
class Reading:
    """How a user's own images are read."""

    image_size: Annotated[int, Ge(8), Le(1024)] | None = _setting(
        None, "N", "Images are stretched to N x N pixels. Default: suits them and the backbone."
    )
    skip_unreadable: bool = _setting(False, SWITCH, "List the unreadable images and go on.")


@dataclass(frozen=True)
class Streaming:
    """The stream of tasks that a run learns."""

    dataset: str = _setting(
        SAMPLE_DATASET,
        "NAME|PATH",
        "cifar10, cifar100, mnist, fashion-mnist, or your own: a folder, a CSV, an .npz or "
        "Parquet. Default: the bundled sample.",
    )
    data_dir: str | None = _setting(
        None, "DIR", "Folder or archive that holds the data set. Default: download it."
    )
    out: str | None = _setting(None, "DIR", "The model directory. Default: a folder under runs/.")
    preset: str = _setting(
        "quick",
        "NAME",
        "quick, best, paper, demo or photos. Default: demo for the sample, photos for a folder, a "
        "CSV or Parquet, otherwise quick.",
    )
    num_tasks: Annotated[int, Ge(1)] | None = _setting(
        None, "N", "Tasks to split the classes into. Default: 5, or fewer under 10 classes."
    )
    class_order: tuple[str | int, ...] | None = _setting(
        None, "LIST", "Every class, by name or index, with commas; or random. Default: the usual."
    )
    validation: Annotated[float, Ge(0), Lt(1)] = _setting(
        0.0, "X", "For tuning: score this share of the training images, held out, not the test set."
    )
    subset: Annotated[int, Ge(1)] | Literal["all"] = _setting(
        1000, "N", "Images for the final attack, or all. PGD-20 always takes all."
    )


@dataclass(frozen=True)
class Settings(Reading, Machine, Judging, Streaming, Recipe):
    """All that `derpll run` takes."""


@dataclass(frozen=True)
class Keeping:
    """What a model directory keeps, and when it takes an update."""

    holdout: Annotated[int, Ge(0)] | None = _setting(
        None,
        "N",
        "The most images of a class that are held out to score it. Default: 30, or fewer under a "
        "small limit on the memory.",
    )
    keep: Annotated[int, Ge(1)] = _setting(3, "N", "Versions kept, counting the one in use.")
    max_drop: Annotated[float, Ge(0), Le(100)] | None = _setting(
        None,
        "POINTS",
        "Refuse the update if robust accuracy on the old classes falls by more. Default: no gate.",
    )


@dataclass(frozen=True)
class Adoption:
    """A classifier that the user has trained."""

    weights: str | None = _setting(
        None, "FILE", "The safetensors weights of the classifier that --backbone builds."
    )
    classes: tuple[str | int, ...] | None = _setting(
        None, "LIST", "The names of its outputs, in order; or none, to keep only its features."
    )
    mean: tuple[Annotated[float, Ge(0), Le(1)], ...] | None = _setting(
        None, "LIST", "What it expects subtracted from each channel of [0, 1] pixels. Default: 0."
    )
    std: tuple[Annotated[float, Gt(0)], ...] | None = _setting(
        None, "LIST", "What it expects each channel then divided by. Default: 1."
    )


@dataclass(frozen=True)
class Update(Machine, Adoption, Judging, Keeping, Reading, Recipe):
    """All that `derpll learn` takes."""
