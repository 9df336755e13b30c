"""The rules, by family. Importing this package registers them all."""

# ruff: noqa: F401

from fl_robust.rules import adaptive, coordinate, iterative, scalarization, selection, subsets
