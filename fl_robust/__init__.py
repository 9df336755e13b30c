"""Byzantine-robust aggregation, and attacks on it, for arrays and tensors.

The public names, and torch with them, are imported when one is first used.
"""

import importlib
import importlib.util
from typing import TYPE_CHECKING

import fl_robust.forking  # noqa: F401  (acts before each fork)

__version__ = "0.1.0"

if TYPE_CHECKING:
    from fl_robust.public import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if name == "theory":
            return importlib.import_module("fl_robust.theory")
        # `from fl_robust import spec` asks here first, and must not bring in torch.
        if name == "__all__" or not (
            name[0] == "_" or importlib.util.find_spec(f".{name}", __name__)
        ):
            public = importlib.import_module("fl_robust.public")
            if name in ("__all__", *public.__all__):
                globals()[name] = getattr(public, name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __getattr__("__all__")
