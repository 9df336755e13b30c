"""The `mg` regression data of Flake and Lawrence, as scaled for the LIBSVM collection."""

import contextlib
import io
from pathlib import Path
from urllib.request import urlopen

import numpy as np

from fl_robust.errors import InputError
from simulations.data.builtin import cache_folder
from simulations.storage.files import replacing

URL = "https://www.csie.ntu.edu.tw/~cjlin/libsvmtools/datasets/regression/mg_scale"
SHAPE = (1385, 6)


def load(data_dir: str | None = None, features: int = 6) -> tuple[np.ndarray, np.ndarray]:
    """Return the first `features` columns and the target. A missing file is downloaded."""
    path = (Path(data_dir) if data_dir else cache_folder() / "data") / "mg_scale"
    if not path.exists():
        try:
            with urlopen(URL, timeout=30) as reply:
                content = reply.read()
            _parse(content, URL)
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as temporary:
                temporary.write_bytes(content)
        except OSError as error:
            raise InputError(
                f"mg_scale is not in {path.parent}, and downloading it there failed ({error}). "
                f"Save {URL} in a folder, and give that as data_dir."
            ) from error
    x, y = _parse(path.read_bytes(), str(path))
    return x[:, :features], y


def _parse(content: bytes, source: str) -> tuple[np.ndarray, np.ndarray]:
    from sklearn.datasets import load_svmlight_file

    with contextlib.suppress(ValueError):
        x, y = load_svmlight_file(io.BytesIO(content))
        if x.shape == SHAPE:
            return x.toarray(), y
    raise InputError(
        f"{source} is not mg_scale's {SHAPE[0]:,} rows of {SHAPE[1]} features. "
        "Put a whole copy of that file in data_dir."
    )
