"""Grids of experiments. Nothing heavy is imported until a run is due."""

from simulations.storage.sweep_file import Cell, Sweep, load_sweep
from simulations.storage.sweep_folder import Row, SweepFolder, default_folder
from simulations.sweep.running import Progress, preview_sweep, run_sweep

__all__ = [
    "Cell",
    "Progress",
    "Row",
    "Sweep",
    "SweepFolder",
    "default_folder",
    "load_sweep",
    "preview_sweep",
    "run_sweep",
]
