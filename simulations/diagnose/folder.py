"""A diagnosis's folder."""

import json
from collections.abc import Sequence
from pathlib import Path

from fl_robust import InputError
from fl_robust.theory import NoGuarantee
from simulations.config import Experiment
from simulations.diagnose.diagnosis import Diagnosis, Row
from simulations.diagnose.figure import draw
from simulations.storage.files import csv_text, replacing, write_json, write_text

FORMAT = 1

SUMMARY, FLOORS, PROBES, PICTURE = "diagnosis.json", "floors.csv", "probes.csv", "diagnosis.png"
SWEEP = "sweep"


def check_owner(folder: Path, experiment: Experiment) -> None:
    """Refuse a folder in which anything but this experiment's diagnosis would be overwritten."""
    taken = [name for name in (SUMMARY, FLOORS, PROBES, PICTURE) if (folder / name).exists()]
    try:
        ours = json.loads((folder / SUMMARY).read_bytes())["experiment"] == experiment.identity()
    except (OSError, ValueError, KeyError, TypeError):
        ours = False
    if taken and not ours:
        raise InputError(f"{folder} has a {taken[0]} from something else. Choose another --out.")


def write(folder: Path, diagnosis: Diagnosis, rows: Sequence[Row]) -> None:
    experiment, probes = diagnosis.experiment, diagnosis.probes
    about = {"rounds": experiment.rounds, "experiment": experiment.identity()}
    write_json(folder / SUMMARY, {"format": FORMAT, **diagnosis.summary(), **about})
    keys = list(dict.fromkeys(key for row in rows for key in row))
    cells = ([row.get(key) for key in keys] for row in rows)
    lines = ([str(c) if isinstance(c, NoGuarantee) else c for c in line] for line in cells)
    write_text(folder / FLOORS, csv_text([keys, *lines]))
    places = ["path"] * diagnosis.on_path + ["random"] * (len(probes.norm2) - diagnosis.on_path)
    points = zip(places, probes.norm2.tolist(), probes.variance.tolist(), strict=True)
    write_text(folder / PROBES, csv_text([("place", "gradient_norm2", "variance"), *points]))
    with replacing(folder / PICTURE) as temporary:
        draw(diagnosis, rows).savefig(temporary)
