"""Choosing the reader for an experiment's `data`, and checking that its keys apply to it."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from fl_robust.errors import InputError
from simulations.config import DataSettings, built_in_name, split_reference
from simulations.data.arrays import read_libsvm, read_npz
from simulations.data.builtin import read_built_in
from simulations.data.dataset import Source
from simulations.data.files import Kind, data_paths, kind_of
from simulations.data.functions import read_function
from simulations.data.images import read_image_folders
from simulations.data.preprocessing import Preprocessing
from simulations.data.unused import FUNCTION_KEYS, agreed_keys, refuse_unused, unused_keys


def read_source(
    settings: DataSettings, given: Preprocessing | None, shared: Collection[str] = ()
) -> Source:
    """Read `settings.data`. A `given` preprocessing says which columns or image size to read.

    A key that has no effect is refused unless it is in `shared`, as in `load_data`.
    """
    name, function = built_in_name(settings.data), split_reference(settings.data)
    if (name or function) and settings.test_data:
        raise InputError("test_data goes with data in a file or a folder. Leave it unset.")
    paths = data_paths(settings)
    try:
        kind = None if name or function else _kind(paths, given, settings)
        unused = unused_keys(settings, kind)
        used = agreed_keys(settings, given, unused) if given else set()
        refuse_unused(unused, {*shared, *used, *(FUNCTION_KEYS if function else ())})
        if name:
            source = read_built_in(name, settings.data_dir)
        elif function:
            source = read_function(settings, used)
        elif kind == "tables":
            from simulations.data.tables import read_tables  # Imports pandas.

            source = read_tables(paths, given, settings)
        elif kind == "images":
            source = read_image_folders(paths, given, settings)
        else:
            source = (read_npz if kind == "arrays" else read_libsvm)(paths, settings)
    except OSError as error:
        raise InputError(f"Cannot read the data: {error}.") from error
    refuse_unused(unused, {*shared, *used})
    return replace(source, unused={key: why for key, why in unused.items() if key not in used})


def _kind(paths: list[Path], given: Preprocessing | None, settings: DataSettings) -> Kind:
    table_wanted = bool(settings.target or (given and given.columns))
    kinds = [kind_of(path, table_wanted) for path in paths]
    if kinds[0] != kinds[-1]:
        raise InputError(f"data holds {kinds[0]}, but test_data {kinds[1]}. Give the same kind.")
    return kinds[0]
