"""The train/test split, and subsampling of the training rows."""

import numpy as np

from fl_robust.errors import InputError
from fl_robust.seeding import stream
from simulations.config import DataSettings
from simulations.data.dataset import Samples, Source

DEFAULT_TEST_FRACTION = 0.2


def train_and_test(
    source: Source, classify: bool, settings: DataSettings
) -> tuple[Samples, Samples]:
    """Hold out the test rows, then draw the sample of training rows that `settings` asks for."""
    train, test, fraction = source.train, source.test, settings.test_fraction
    if settings.test_data and fraction is not None:
        raise InputError("Give test_data or test_fraction, not both.")
    if test is None or fraction is not None:
        held = _held_out(
            train, classify, DEFAULT_TEST_FRACTION if fraction is None else fraction, settings.seed
        )
        test = train.take(np.flatnonzero(held))
        train = train.take(np.flatnonzero(~held)) if len(test) else train
    if settings.samples and settings.data_fraction < 1:
        raise InputError("Give samples or data_fraction, not both.")
    count = settings.samples or max(1, round(settings.data_fraction * len(train)))
    if count > len(train):
        raise InputError(f"samples is {count}, but there are only {len(train)} training rows.")
    if count < len(train):
        train = train.take(np.sort(stream(settings.seed, "sample").permutation(len(train))[:count]))
    return train, test


def _held_out(rows: Samples, classify: bool, fraction: float, seed: int) -> np.ndarray:
    """Mark the test rows, stratified by class and site.

    The rows are shuffled, grouped, and picked at even steps. The first row of each group stays in
    the training set, so even the smallest class or site is trained on.
    """
    count = len(rows)
    group = np.unique(rows.y, return_inverse=True)[1] if classify else np.zeros(count, dtype=int)
    if rows.site is not None:
        group = group + rows.site * (group.max() + 1)
    order = stream(seed, "test split").permutation(count)
    order = order[np.argsort(group[order], kind="stable")]
    spare = order[1:][np.diff(group[order]) == 0]
    wanted = min(len(spare), max(round(fraction * count), int(fraction > 0)))
    held = np.zeros(count, dtype=bool)
    held[spare[(2 * np.arange(wanted) + 1) * len(spare) // max(2 * wanted, 1)]] = True
    return held
