"""Results and progress, for people and for spreadsheets. `page` and `plots` load matplotlib."""

from derpll.reporting.comparisons import comparison_text
from derpll.reporting.progress import show_progress, tell
from derpll.reporting.runs import results_text, stage_line
from derpll.reporting.spreadsheet import results_csv
from derpll.reporting.tensorboard import tensorboard_log
from derpll.reporting.wording import label

__all__ = [
    "comparison_text",
    "label",
    "results_csv",
    "results_text",
    "show_progress",
    "stage_line",
    "tell",
    "tensorboard_log",
]
