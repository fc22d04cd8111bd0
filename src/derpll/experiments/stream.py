"""Cut a data set into tasks, and settle the settings that depend on the data."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from derpll.config import Settings
from derpll.data import ClassName, Dataset, ImageSet
from derpll.data.splits import hold_out
from derpll.errors import InputError, unknown
from derpll.memory import Allowance, require_room
from derpll.objectives import find_method, gamma_of
from derpll.runtime import derive_generator
from derpll.training import augmentations, replay_size

_USUAL_TASK_COUNT = 5


@dataclass(frozen=True)
class Stream:
    """The classes of each task, the images to learn them from, and the images to score."""

    tasks: list[list[ClassName]]
    train: ImageSet
    scored: ImageSet

    def unscored_classes(self) -> list[ClassName]:
        return [name for name, size in self.scored.sizes_by_name().items() if not size]

    def lessons(self, method: str) -> list[list[ClassName]]:
        """The classes of each call to `Learner.learn`."""
        if find_method(method).all_at_once:
            return [[name for task in self.tasks for name in task]]
        return self.tasks


def plan(settings: Settings, dataset: Dataset) -> tuple[Settings, Stream]:
    """`settings` with nothing left open, and the stream that they describe."""
    order = _class_order(settings, dataset)
    tasks = _split(order, settings.num_tasks)
    train, scored = dataset.train, dataset.test
    if settings.validation:
        train, scored = hold_out(train, settings.validation)
    _require_images(settings, train, [[name] for name in order], "training")
    _require_images(settings, scored, tasks, "validation" if settings.validation else "test")
    allowance = Allowance.of(settings, train.image_shape, len(order))
    for class_count in (len(order), len(tasks[0])):
        require_room(settings, train, class_count)
    settled = replace(
        settings,
        class_order=tuple(order),
        num_tasks=len(tasks),
        replay_size=replay_size(settings, allowance, train),
        subset="all" if settings.attack == "pgd" else settings.subset,
        augment=augmentations(settings, settings.dataset, dataset.mirrorable),
        gamma=gamma_of(settings),
    )
    return settled, Stream(tasks, train, scored)


def _class_order(settings: Settings, dataset: Dataset) -> list[ClassName]:
    classes = dataset.train.classes
    if settings.class_order is None:
        return [classes[index] for index in dataset.usual_order or range(len(classes))]
    if settings.class_order == ("random",):
        generator = derive_generator(settings.seed, "class order")
        return [classes[index] for index in torch.randperm(len(classes), generator=generator)]
    known = {str(name): name for name in classes}
    # Where names are numbers themselves, an index could be mistaken for one.
    by_index = {} if any(name.isdecimal() for name in known) else dict(enumerate(classes))
    lookup = known | {str(index): name for index, name in by_index.items()}
    if strangers := [str(item) for item in settings.class_order if str(item) not in lookup]:
        raise unknown("class in class_order", strangers[0], known)
    order = [lookup[str(item)] for item in settings.class_order]
    if repeated := [name for name, count in Counter(order).items() if count > 1]:
        raise InputError(f"class_order lists {repeated[0]!r} twice. List every class once.")
    if left_out := [repr(name) for name in classes if name not in order]:
        raise InputError(f"class_order leaves out {', '.join(left_out)}. List every class once.")
    return order


def _split(order: Sequence[ClassName], count: int | None) -> list[list[ClassName]]:
    """Tasks as equal as can be, the larger ones first."""
    if len(order) < 2:
        raise InputError("The data set has a single class. A classifier needs at least two.")
    count = count or min(_USUAL_TASK_COUNT, len(order) // 2)
    if count >= len(order):
        raise InputError(
            f"num_tasks = {count} is too many for {len(order)} classes. The first task needs two, "
            f"since one class alone teaches nothing: use at most {len(order) - 1}."
        )
    parts = torch.arange(len(order)).tensor_split(count)
    return [[order[position] for position in part] for part in parts]


def _require_images(
    settings: Settings, images: ImageSet, groups: Sequence[Sequence[ClassName]], split: str
) -> None:
    sizes = images.sizes_by_name()
    for group in groups:
        if not any(sizes[name] for name in group):
            remedy = (
                f"Change validation = {settings.validation}" if settings.validation else "Add some"
            )
            names = ", ".join(map(repr, group))
            raise InputError(f"{settings.dataset} has no {split} images of {names}. {remedy}.")
