"""Verdicts on single images, and the scores and metrics that they add up to."""

from derpll.evaluation.api import Score, evaluate_network
from derpll.evaluation.judge import ATTACK, PROTOCOLS, Judge, Verdicts

__all__ = ["ATTACK", "PROTOCOLS", "Judge", "Score", "Verdicts", "evaluate_network"]
