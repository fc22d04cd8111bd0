"""Which new images are trained on, and which are held out for good."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from derpll.data import ClassName, ImageSet
from derpll.data.reading import Keyed, settle_clashes
from derpll.data.sources import Listing
from derpll.data.twins import choose_aside, twins_among
from derpll.events import Listener
from derpll.memory import Allowance, Memory
from derpll.memory.store import BYTES_BESIDE_AN_IMAGE
from derpll.storage import History


@dataclass(frozen=True)
class Division:
    """`held_out` includes what was held out before. `copies` are neither that nor trained on."""

    train: ImageSet
    train_keys: Tensor
    held_out: Memory
    copies: int

    def partly_stored(self, memory: Memory, earlier: Sequence[ClassName]) -> list[ClassName]:
        """The classes that have been trained on an image that `memory` lacks."""
        lost = self.train.labels[~torch.isin(self.train_keys, memory.keys)]
        return list(dict.fromkeys([*earlier, *(self.train.classes[i] for i in lost.unique())]))


def divide(
    new: Keyed, listing: Listing, classes: Sequence[ClassName], history: History, listen: Listener
) -> Division:
    """A known class holds out more only while all that it was trained on is stored.

    Otherwise a photo that comes again months later could not be told from a new one.
    """
    images, limits, shape = new.images.relabelled(classes), history.limits, history.image_shape
    remembered, held = (
        ImageSet(each.images, each.labels, images.classes)
        for each in (history.memory, history.held_out)
    )
    clashing = _stored_under_another_label(
        new, images, (history.memory, history.held_out), listing, listen
    )
    barred = clashing | twins_among(images, held)
    left = Allowance.of(limits, shape, len(classes)).room_beside(history.memory)
    room = left.images.minimum(left.bytes // (math.prod(shape) + BYTES_BESIDE_AN_IMAGE))
    room.clamp_(max=limits.most_held_out(shape, len(classes)))
    closed = set(history.current.partly_stored if history.versions else ())
    room[[position for position, name in enumerate(classes) if name in closed]] = 0
    eligible = (
        ~barred & ~torch.isin(new.keys, history.memory.keys) & ~twins_among(images, remembered)
    )
    aside, twins = choose_aside(images, eligible, room - held.class_sizes())
    trained = ~(barred | aside | twins)
    return Division(
        images.take(trained),
        new.keys[trained],
        history.held_out.extended(Memory.of(images.images[aside], images.labels[aside])),
        int(((barred | twins) & ~clashing).sum()),
    )


def _stored_under_another_label(
    new: Keyed, images: ImageSet, stores: Sequence[Memory], listing: Listing, listen: Listener
) -> Tensor:
    labels = {
        key: label
        for store in stores
        for key, label in zip(store.keys.tolist(), store.labels.tolist(), strict=True)
    }
    earlier = torch.tensor([labels.get(key, -1) for key in new.keys.tolist()])
    clashing = (earlier >= 0) & (earlier != images.labels)
    clashes = [
        f"{new.places[row]} is {images.classes[images.labels[row]]!r}, and the model stores it as "
        f"{images.classes[earlier[row]]!r} (`derpll forget` removes a class)"
        for row in torch.where(clashing)[0].tolist()
    ]
    settle_clashes(listing, clashes, listen)
    return clashing
