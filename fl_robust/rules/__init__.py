"""The rules, by family. Importing this package registers them all."""

from fl_robust.rules import (  # noqa: F401
    adaptive,
    coordinate,
    iterative,
    scalarization,
    selection,
    subsets,
)
