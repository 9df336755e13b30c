"""The papers' figures and the tournament, each from a sweep file in `simulations/presets`."""

from simulations.reproduce.catalogue import PRESETS, Preset, find

__all__ = ["PRESETS", "Preset", "find"]
