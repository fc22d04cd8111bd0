"""Benchmark runs: a data set as a stream of tasks, learned and scored in turn."""

from derpll.experiments.runner import run

__all__ = ["run"]
