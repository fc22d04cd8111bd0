"""Which new images are trained on, and which are held out for good."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from derpll.data import ClassName, ImageSet
from derpll.data.reading import Keyed, keys_of, settle_clashes
from derpll.data.sources import Listing
from derpll.data.twins import choose_aside, twins_among
from derpll.events import Listener
from derpll.memory import Memory
from derpll.storage import History

_NO_FLOOR = 2**63 - 1


@dataclass(frozen=True)
class Division:
    """`held_out` includes what was held out before. `floors` is as in `Version`."""

    train: ImageSet
    held_out: Memory
    floors: list[int | None]
    copies: int


def divide(
    new: Keyed, listing: Listing, classes: Sequence[ClassName], history: History, listen: Listener
) -> Division:
    """Each class holds out its lowest keys, and later only keys below all that it trained on.

    So a photo that comes again months later is never held out after it was trained on, although
    nothing records that it was seen.
    """
    images, count = new.images.relabelled(classes), len(classes)
    remembered, held = (
        ImageSet(each.images, each.labels, images.classes)
        for each in (history.memory, history.held_out)
    )
    stored, clashing = _stored_already(new, images, (remembered, held), listing, listen)
    # Under two labels, or as good as a held-out image.
    barred = clashing | torch.isin(new.keys, keys_of(held.images[:])) | twins_among(images, held)
    floors = torch.full((count,), _NO_FLOOR)
    for position, floor in enumerate(history.current.floors if history.versions else ()):
        floors[position] = _NO_FLOOR if floor is None else floor
    eligible = (new.keys < floors[images.labels]) & ~stored & ~twins_among(images, remembered)
    limits = history.limits
    room = (limits.memory - remembered.class_sizes()).clamp(max=limits.most_held_out)
    aside, twins = choose_aside(images, eligible & ~barred, room - held.class_sizes())
    trained = ~(barred | aside | twins)
    floors.scatter_reduce_(0, images.labels[trained], new.keys[trained], "amin")
    return Division(
        images.take(trained),
        history.held_out.extended(images.images[aside], images.labels[aside]),
        [None if floor == _NO_FLOOR else floor for floor in floors.tolist()],
        int(((barred | twins) & ~clashing).sum()),
    )


def _stored_already(
    new: Keyed, images: ImageSet, stores: Sequence[ImageSet], listing: Listing, listen: Listener
) -> tuple[Tensor, Tensor]:
    """Which images the directory holds, and which of those under another label."""
    labels = {
        key: label
        for store in stores
        for key, label in zip(keys_of(store.images[:]).tolist(), store.labels.tolist(), strict=True)
    }
    earlier = torch.tensor([labels.get(key, -1) for key in new.keys.tolist()])
    clashing = (earlier >= 0) & (earlier != images.labels)
    clashes = [
        f"{new.places[row]} is {images.classes[images.labels[row]]!r}, and the model stores it as "
        f"{images.classes[earlier[row]]!r} (`derpll forget` removes a class)"
        for row in torch.where(clashing)[0].tolist()
    ]
    settle_clashes(listing, clashes, listen)
    return earlier >= 0, clashing
