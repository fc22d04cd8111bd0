"""Streams of tasks, grids of runs, the paper's experiments, and their reports."""
