"""A diagnosis's folder."""

from collections.abc import Sequence
from pathlib import Path

from fl_robust.theory import NoGuarantee
from simulations.config import Experiment
from simulations.diagnose.diagnosis import Diagnosis, Row
from simulations.diagnose.figure import draw
from simulations.report import drawing
from simulations.storage.files import csv_text, write_json, write_table, write_text
from simulations.storage.folders import FolderKind, unusable

SUMMARY, FLOORS, PROBES, PICTURE = "diagnosis.json", "floors.csv", "probes.csv", "diagnosis.png"
SWEEP = "sweep"

_KIND = FolderKind(
    "diagnosis", SUMMARY, format=1, required={"experiment": dict}, results=(FLOORS, PROBES, PICTURE)
)


def check_owner(folder: Path, experiment: Experiment) -> None:
    """Refuse a folder in which anything but this experiment's diagnosis would be overwritten."""
    stored = (_KIND.read(folder) or {}).get("experiment")
    if conflict := _KIND.conflict(folder, experiment.identity(), stored):
        raise unusable(conflict)


def write(folder: Path, diagnosis: Diagnosis, rows: Sequence[Row]) -> None:
    experiment, probes = diagnosis.experiment, diagnosis.probes
    about = {"rounds": experiment.rounds, "experiment": experiment.identity()}
    write_json(folder / SUMMARY, {"format": _KIND.format, **diagnosis.summary(), **about})
    table = [{k: str(v) if isinstance(v, NoGuarantee) else v for k, v in r.items()} for r in rows]
    write_table(folder / FLOORS, table)
    places = ["path"] * diagnosis.on_path + ["random"] * (len(probes.norm2) - diagnosis.on_path)
    points = zip(places, probes.norm2.tolist(), probes.variance.tolist(), strict=True)
    write_text(folder / PROBES, csv_text([("place", "gradient_norm2", "variance"), *points]))
    with drawing.style():
        drawing.save(draw(diagnosis, rows), folder / PICTURE)
