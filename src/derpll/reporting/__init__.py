"""Results and progress, for people and for spreadsheets."""

from derpll.reporting.progress import show_progress
from derpll.reporting.spreadsheet import results_csv
from derpll.reporting.tables import results_text, stage_line

__all__ = ["results_csv", "results_text", "show_progress", "stage_line"]
