"""Every setting, once: its type, its limits, its help, and its value under the `quick` preset."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Le, Lt

SAMPLE_DATASET = "fashion-sample"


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
class Recipe(Selection):
    """How a task is learned."""

    method: str = _setting(
        "calibrated",
        "NAME",
        "calibrated, derpll, derpll-literal, finetune, replay, joint or module:function.",
    )
    selector: str = _setting(
        "kernel-herding",
        "NAME",
        "kernel-herding, bilevel, bilevel-paper, influence, herding, random or module:function.",
    )
    backbone: str = _setting("small", "NAME", "small, resnet18 or module:function.")
    memory: Annotated[int, Ge(1)] = _setting(100, "N", "Images remembered for each class.")
    eps: Annotated[float, Ge(0), Lt(1)] = _setting(
        8 / 255, "X", "The attacker's L∞ radius, for pixels in [0, 1]: 8/255 or 0.0314."
    )
    attack_steps: Annotated[int, Ge(1)] = _setting(
        1, "N", "PGD steps in training; 1 is the single-step mode."
    )
    gamma: Annotated[float, Ge(0)] | None = _setting(
        None, "X", "Weight of the distillation term. Default: the method's own."
    )
    epochs: Annotated[int, Ge(1)] = _setting(12, "N", "Passes over each task.")
    batch_size: Annotated[int, Ge(2)] = _setting(128, "N", "New images in a batch.")
    replay_size: Annotated[int, Ge(1)] = _setting(32, "N", "Remembered images in a batch.")
    lr: Annotated[float, Gt(0)] = _setting(0.2, "X", "Peak learning rate.")
    weight_decay: Annotated[float, Ge(0)] = _setting(5e-4, "X", "SGD's weight decay.")
    averaging: Annotated[float, Ge(0), Le(1)] = _setting(
        0.25, "X", "Average the weights over about this share of a task's steps; 0 for never."
    )
    augment: tuple[str, ...] | None = _setting(
        None, "LIST", "Any of crop, flip and paste, or none. Default: those that suit the data."
    )
    seed: Annotated[int, Ge(0), Le(2**63 - 1)] = _setting(0, "N", "Seeds every random choice.")


@dataclass(frozen=True)
class Settings(Recipe):
    """A recipe, the stream of tasks that it is run on, and where."""

    dataset: str = _setting(
        SAMPLE_DATASET,
        "NAME|FILE",
        "cifar10, cifar100, mnist, fashion-mnist or an .npz file. Default: the bundled sample.",
    )
    data_dir: str | None = _setting(
        None, "DIR", "Folder or archive that holds the data set. Default: download it."
    )
    out: str | None = _setting(None, "DIR", "The model directory. Default: a folder under runs/.")
    preset: str = _setting(
        "quick", "NAME", "quick, paper or demo. Default: demo for the sample, otherwise quick."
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
    device: str = _setting("auto", "NAME", "auto, cpu, cuda, cuda:N or mps.")
    precision: str = _setting(
        "auto", "NAME", "auto, bf16 (the tuned path) or fp32 (the plain one)."
    )
