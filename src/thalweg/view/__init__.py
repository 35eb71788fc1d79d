"""Ways to see a run. Plots and pages need the extra thalweg[plot]; step tables need nothing."""

from thalweg.charts.history import plot_runs
from thalweg.view.fits import plot_fit
from thalweg.view.lesson import write_lesson
from thalweg.view.playback import write_playback
from thalweg.view.plots import plot_paths, plot_schedule
from thalweg.view.tables import StepTable, step_table

__all__ = [
    "StepTable",
    "plot_fit",
    "plot_paths",
    "plot_runs",
    "plot_schedule",
    "step_table",
    "write_lesson",
    "write_playback",
]
