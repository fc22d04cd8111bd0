"""One evaluation from start to end, whatever the model and the images came from."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from derpll import __version__
from derpll.assessment.audit import audit, cautions
from derpll.assessment.request import Request
from derpll.data import ImageSet
from derpll.evaluation import Judge, Ledger, Subject, Tasks, Verdicts, stratified
from derpll.evaluation.figures import in_detail, score
from derpll.events import Listener, Notice
from derpll.storage.evaluations import Archive, Folder, bytes_of, file_name, weights_digest


class Outcome(NamedTuple):
    """`verdicts` are on `rows`, for each protocol and then each of the request's threats."""

    figures: dict[str, Any]
    verdicts: dict[str, list[Verdicts]]
    rows: Tensor


@dataclass(frozen=True)
class Sitting:
    """`home` holds the progress, and a sweep over ε, where the request names no folder."""

    request: Request
    model: nn.Module
    subject: Subject
    tasks: Tasks | None
    protocols: Sequence[str]
    listen: Listener
    home: Path | None = None

    def assess(
        self, images: ImageSet, about: Mapping[str, Any], doubts: Sequence[str] = ()
    ) -> Outcome:
        """`doubts` are reasons that the caller knows for which the figures may be too high."""
        request = self.request
        request.threats[-1].check_against(images.image_shape)
        rows = stratified(request.subset, request.seed, images.labels)
        scored = images if len(rows) == len(images) else images.take(rows)
        doubts = [*doubts, *cautions(self.subject, scored)]
        for doubt in doubts:
            self.listen(Notice(doubt))
        with self._folder(scored) as folder:
            judge = Judge(
                self.subject, request.attack, request.seed, self.listen, folder or Ledger()
            )
            if isinstance(folder, Archive):
                folder.begin(scored, rows, self._attacked_protocols(), request.threats)
            found = judge.under(self.protocols, scored, request.threats, self.tasks)
            figures = {
                **about,
                "subset_of": len(images) if len(rows) < len(images) else None,
                "cautions": doubts,
                **self._figures(found, scored),
            }
            if request.audit:
                figures["audit"] = audit(judge, scored, request.headline, images)
            if folder and (request.out or len(request.threats) > 1):
                self._save(folder, figures)
        return Outcome(figures, found, rows)

    def _attacked_protocols(self) -> Sequence[str]:
        return self.protocols[:1] if self.tasks and len(self.tasks) == 1 else self.protocols

    def _figures(self, found: Mapping[str, list[Verdicts]], scored: ImageSet) -> dict[str, Any]:
        request = self.request
        place = request.threats.index(request.headline)
        headline = {protocol: each[place] for protocol, each in found.items()}
        curve = []
        for index, threat in enumerate(request.threats):
            point: dict[str, Any] = {"eps": threat.eps}
            for protocol, each in found.items():
                file = file_name(
                    self._attacked_protocols()[-1 if protocol == "task_aware" else 0], threat
                )
                saved = {"file": file} if request.save_adversarial else {}
                point[protocol] = {**(score(each[index]) or {}), **saved}
            curve.append(point)
        return {
            "attack": request.attack,
            "norm": request.headline.norm,
            "eps": request.headline.eps,
            "seed": request.seed,
            "precision": self.subject.runtime.precision,
            "versions": {"derpll": __version__, "torch": str(torch.__version__)},
            **in_detail(headline, scored.labels, scored.classes, self.tasks, request.attack),
            "curve": curve,
            "audit": None,
        }

    def _save(self, folder: Folder, figures: Mapping[str, Any]) -> None:
        try:
            folder.save({**figures, "weights": weights_digest(self.model.state_dict())})
        except OSError as error:
            if self.request.out:
                raise
            self.listen(Notice(f"{folder.path}: {error.strerror}. To keep a result, give --out."))
        else:
            where = self.request.out or folder.path.parents[1]
            self.listen(Notice(f"Kept in {folder.path}. For a page: derpll report {where}"))

    @contextmanager
    def _folder(self, scored: ImageSet) -> Iterator[Folder | None]:
        request = self.request
        if not (place := request.out or self.home):
            yield None
            return
        key = self._key(scored)
        kind = Archive if request.save_adversarial else Folder
        folder = kind(request.out or place / key, key, self.listen)
        with folder.claiming() if request.out else nullcontext():
            with folder.continuing():
                yield folder
            folder.tidy()

    def _key(self, scored: ImageSet) -> str:
        """Of all that decides the verdicts. A model's answers stand in for its code."""
        request, runtime = replace(self.request, out=None, audit=False), self.subject.runtime
        asked = (__version__, request, self.tasks, self.protocols, runtime, scored.image_shape)
        digest = hashlib.sha256(repr((asked, weights_digest(self.model.state_dict()))).encode())
        with torch.no_grad():
            answers = self.subject.decide(runtime.pixels(scored.images[:8])).half()
        for tensor in (answers, scored.labels):
            digest.update(bytes_of(tensor))
        for piece in scored.pieces():
            digest.update(bytes_of(piece))
        return digest.hexdigest()[:16]
