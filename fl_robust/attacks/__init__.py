"""The attacks, by family. Importing this package registers them all."""

from fl_robust.attacks import bounded, evasive, local, mimic, optimal, statistical  # noqa: F401
