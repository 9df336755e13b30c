"""Use a trained model: prepare new samples as its training data was, and read its outputs."""

import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from clients.batches import as_given
from fl_robust.errors import InputError
from simulations.config import DataSettings, Experiment
from simulations.data.arrays import as_array, as_images
from simulations.data.files import reading
from simulations.data.images import read_images
from simulations.data.prepared import blank_data
from simulations.data.preprocessing import read_preprocessing
from simulations.models import build_model
from simulations.models.objectives import predicted
from simulations.storage.fingerprints import file_digests
from simulations.storage.identity import changed_files
from simulations.storage.run_folder import MODEL, PREPROCESSING, RunFolder

Saved = str | Path | dict[str, Any]
"""The path of a run's preprocessing.json, or its contents."""


def prepare(samples: Any, preprocessing: Saved, **settings: Any) -> Any:
    """Return the model's inputs for new samples, one row each, in order.

    `samples` has the form that the model was trained on: a table's path or a DataFrame, an array,
    a list of image files, or a dict of arrays. A dict gives a dict of tensors, and the others one
    tensor. A table needs no target column. `settings` are an experiment's keys, such as
    `encoding`, `missing` or `dtype`.
    """
    fitted, options = read_preprocessing(preprocessing), DataSettings(**settings)
    if fitted.columns is not None:
        from simulations.data.tables import read_new_rows  # Imports pandas.

        x = read_new_rows(samples, fitted, options)
    elif isinstance(samples, list) and samples and isinstance(samples[0], str | Path):
        x = read_images(list(map(Path, samples)), fitted.scaling.shape if fitted.scaling else ())
    else:
        x = as_array(samples)
        x = x if fitted.scaling and x.shape[1:] == fitted.scaling.shape else as_images(x)
    return as_given(fitted.apply(x, getattr(torch, options.dtype)))


def predictions(outputs: Tensor, preprocessing: Saved) -> list[Any]:
    """Turn a model's outputs into class labels, or into numbers in the target's own units."""
    target = read_preprocessing(preprocessing).target
    chosen = predicted(torch.atleast_1d(outputs.detach()), len(target.classes or ()))
    if target.classes is None:
        return (chosen.double() * target.std + target.mean).tolist()
    whole = all(re.fullmatch(r"0|-?[1-9][0-9]*", name) for name in target.classes)
    labels = [int(name) if whole else name for name in target.classes]
    return [labels[index] for index in chosen.tolist()]


def load_model(folder: str | Path) -> nn.Module:
    """Return the model that the run in `folder` trained, ready to predict. It needs no data."""
    run = RunFolder(Path(folder))
    experiment, fitted = run.experiment(), read_preprocessing(run.path / PREPROCESSING)
    summary = run.summary() or {}
    if what := changed_files(summary, file_digests(Experiment(model=experiment.model))):
        raise InputError(
            f"{what} has changed since {run.path} was trained. Restore it, or if the model is the "
            f"same, build it yourself and load {MODEL} into it."
        )
    model = build_model(experiment, blank_data(experiment, fitted))
    with reading(str(run.path / MODEL), "Give the folder of a finished run, with its own model."):
        weights = load_file(run.path / MODEL)
    if summary.get("status", "unfinished") != "unfinished":
        run.check_model(summary)
    model.load_state_dict(weights)
    return model.eval()
