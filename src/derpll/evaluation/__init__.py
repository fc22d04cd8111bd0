"""Verdicts on single images, and the scores and metrics that they add up to."""

from derpll.evaluation.cascade import attack_name, members
from derpll.evaluation.judge import PROTOCOLS, Judge, Ledger, Tasks, Verdicts
from derpll.evaluation.subject import Subject
from derpll.evaluation.subsets import stratified

__all__ = [
    "PROTOCOLS",
    "Judge",
    "Ledger",
    "Subject",
    "Tasks",
    "Verdicts",
    "attack_name",
    "members",
    "stratified",
]
