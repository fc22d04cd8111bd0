"""What an evaluation is asked to do, checked before any work."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from derpll.attacks import Threat
from derpll.config.presets import USUAL_EPS
from derpll.config.resolve import check_radius, validate
from derpll.config.settings import split_commas
from derpll.errors import InputError, unknown
from derpll.evaluation import attack_name

_MOST_RADII = 100
_OPTIONS = ("attack", "eps", "norm", "subset", "audit", "seed", "out", "save_adversarial")


@dataclass(frozen=True)
class Request:
    """`threats` grow in radius. The detailed figures and the audit are for the `headline` one."""

    attack: str
    threats: list[Threat]
    headline: Threat
    subset: int | str
    seed: int
    audit: bool
    out: Path | None
    save_adversarial: bool

    @classmethod
    def of(cls, usual: Threat, usual_seed: int, **options: Any) -> Self:
        """The `usual` values are the model's own. An option that is None is not given."""
        if strangers := options.keys() - set(_OPTIONS):
            raise unknown("option", min(strangers), (*_OPTIONS, "precision", "quiet"))
        given = {name: value for name, value in options.items() if value is not None}
        norm = validate("norm", given.get("norm", usual.norm))
        radii = radii_of(given.get("eps", usual.eps if norm == usual.norm else USUAL_EPS[norm]))
        for eps in radii:
            check_radius(eps, norm)
        threats = [Threat(eps, norm) for eps in sorted(radii)]
        request = cls(
            attack_name(validate("attack", given.get("attack", "strong"))),
            threats,
            usual if usual in threats else threats[-1],
            validate("subset", given.get("subset", "all")),
            validate("seed", given.get("seed", usual_seed)),
            bool(given.get("audit")),
            Path(validate("out", given["out"])).expanduser() if "out" in given else None,
            bool(given.get("save_adversarial")),
        )
        if isinstance(given.get("save_adversarial"), str | os.PathLike) or (
            request.save_adversarial and not request.out
        ):
            raise InputError("Name the folder with --out, beside the switch --save-adversarial.")
        if request.audit and not request.headline.eps:
            raise InputError("An audit compares attacks, and at eps = 0 there are none. Raise eps.")
        return request


def radii_of(eps: Any) -> list[float]:
    """One value or several, in the order given."""
    eps = eps.tolist() if hasattr(eps, "tolist") else eps
    items = split_commas(eps) if isinstance(eps, str) else eps
    radii = [
        validate("eps", item) for item in (items if isinstance(items, list | tuple) else [eps])
    ]
    if not 0 < len(radii) <= _MOST_RADII:
        raise InputError(f"eps has {len(radii)} values. Give from 1 to {_MOST_RADII}.")
    if len({f"{radius:.6g}" for radius in radii}) < len(radii):
        raise InputError("eps lists a value twice. Give each once.")
    return radii
