"""Load the user's Python files, named as `file.py:name`.

Each folder becomes a package of its own. Inside it, `import utils` finds the neighbour `utils.py`
as it would in a script, but under a private name. So a neighbour called `clients.py` or
`datasets.py` replaces nothing for anybody else, and two folders may each have a `utils.py`.
A file runs again when it, or a module of the user's that it imports, has changed.
"""

import builtins
import hashlib
import importlib
import inspect
import random
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import numpy as np
import psutil
import torch

from fl_robust import ATTACKS, PRE_AGGREGATORS, RULES
from fl_robust.errors import InputError, unknown
from fl_robust.seeding import derive_seed
from fl_robust.spec import parse_spec
from simulations.config import split_reference
from simulations.plugins.imports import OURS, digest, imported_files, is_neighbour

_PREFIX = "_fl_robust_user_"
_folders: dict[str, Path] = {}
_ran: dict[str, dict[tuple[str, Path], str]] = {}
"""For each folder's package, the digest that each module had when its files were run."""


def load_module(path: str | Path) -> ModuleType:
    """Run a Python file, unless it has run as it now is, and return it as a module."""
    file = Path(path).expanduser().resolve()
    if not file.is_file():
        raise InputError(f"There is no file {file}. Check the path.")
    package = _package_of(file.parent)
    name = f"{package}.{file.stem.replace('.', '_')}"
    if any(digest(path) != known for (_, path), known in _ran[package].items()):
        _forget(package, [module for module, _ in _ran[package]])
    if name not in sys.modules or (name, file) not in _ran[package]:
        importlib.invalidate_caches()
        imported = imported_files(file)
        if any(_may_be_stale(*module) for module in imported.items()):
            _forget(package, imported)
        try:
            _run(name, file)
        finally:
            for module in {name: file, **imported_files(file)}.items():
                _ran[package].setdefault(module, digest(module[1]))
    return sys.modules[name]


def is_loaded_file(module: str) -> bool:
    """Tell whether a module's name is that of a file run here, or of one of its neighbours."""
    return module.startswith(_PREFIX)


def _run(name: str, file: Path) -> None:
    if name not in sys.modules:  # or a neighbour has imported it
        loader = _Loader(name, str(file))
        spec = spec_from_file_location(name, file, loader=loader)
        assert spec is not None
        sys.modules[name] = module_from_spec(spec)
        try:
            with user_code(f"Loading {file.name}"), seeded("import"):
                loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise


def _may_be_stale(name: str, path: Path) -> bool:
    """Tell whether the user's program imported a module by itself, maybe before it was edited."""
    known = any(ran.get((name, path)) == digest(path) for ran in _ran.values())
    edited = path.stat().st_mtime > psutil.Process().create_time()
    return name in sys.modules and edited and not known


def _forget(package: str, modules: Iterable[str]) -> None:
    """Unload a folder's files and these modules, with the rules and attacks that they define."""
    tops = {package, *(module.partition(".")[0] for module in modules)}
    names = {name for name in list(sys.modules) if name.partition(".")[0] in tops}
    for name in names:
        # Python tells a changed file by its size and the second of its change.
        if cached := getattr(sys.modules.pop(name, None), "__cached__", None):
            with suppress(OSError):
                Path(cached).unlink()
    for registry in (RULES, PRE_AGGREGATORS, ATTACKS):
        registry.forget(names)
    _open_package(package)


def load_object(reference: str) -> Any:
    """Return what `file.py:name` names. `file.py:name(key=value)` binds those arguments."""
    parts = split_reference(reference)
    if parts is None:
        raise InputError(f"Write {reference!r} as file.py:name, with the name of a function in it.")
    module = load_module(parts[0])
    name = parts[1].partition("(")[0].strip()
    if not hasattr(module, name):
        own = [
            key
            for key, value in vars(module).items()
            if getattr(value, "__module__", None) == module.__name__
        ]
        raise unknown(f"name in {Path(parts[0]).name}:", name, own)
    found, call = getattr(module, name), parse_spec(parts[1])[0]
    return partial(found, *call.args, **call.kwargs) if call.args or call.kwargs else found


def load_callable(reference: str) -> Any:
    """Load a function, or make an instance of a class such as an nn.Module."""
    found = load_object(reference)
    with user_code(f"Building {reference}"):
        return found() if isinstance(getattr(found, "func", found), type) else found


def free_parameters(function: Any) -> set[str]:
    """Return the names of the parameters that a reference's brackets have not bound."""
    return inspect.signature(function).parameters.keys() - getattr(function, "keywords", {})


def call_with(function: Any, offered: Mapping[str, Any], what: str) -> Any:
    """Call the user's `function` with those of the `offered` arguments that it has names for."""
    with user_code(what):
        wanted = free_parameters(function)
        return function(**{key: value for key, value in offered.items() if key in wanted})


@contextmanager
def user_code(what: str, *, only_in_files: bool = False) -> Iterator[None]:
    """Turn an exception from the user's code into a short error that names their file and line.

    With `only_in_files`, one that passed through none of the user's files stays as it is.
    """
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        places = [
            f" at {Path(frame.f_code.co_filename).name}, line {line}"
            for frame, line in traceback.walk_tb(error.__traceback__)
            if is_loaded_file(frame.f_globals.get("__name__", ""))
        ]
        if only_in_files and not places:
            raise
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{what} failed{places[-1] if places else ''}: {type(error).__name__}: {cause}"
        ) from error


@contextmanager
def seeded(*key: int | str) -> Iterator[None]:
    """Seed the global generators that layers and users' code draw from, and restore them after."""
    seed, python_state, numpy_state = derive_seed(*key), random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def _package_of(folder: Path) -> str:
    name = _PREFIX + hashlib.sha256(bytes(folder)).hexdigest()[:12]
    if name not in _folders:
        if not _folders:
            sys.meta_path.insert(0, _Finder())
        _folders[name] = folder
        _open_package(name)
        # For importlib.import_module. It comes last, so that it hides no installed module.
        sys.path.append(str(folder))
    return name


def _open_package(name: str) -> None:
    sys.modules[name], _ran[name] = module_from_spec(ModuleSpec(name, None, is_package=True)), {}
    sys.modules[name].__path__.append(str(_folders[name]))


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """Compile the file as it is. Cached bytecode misses a quick edit that keeps its size."""
        return self.source_to_code(self.get_data(self.path), self.path)

    def exec_module(self, module: ModuleType) -> None:
        importer = partial(_import, module.__name__)
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": importer}
        super().exec_module(module)


class _Finder:
    """Loads the neighbours of a user's file with `_Loader`, so that their imports work alike."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith(_PREFIX) else None
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


def _import(
    importer: str,
    name: str,
    globals: Any = None,
    locals: Any = None,
    fromlist: Sequence[str] | None = (),
    level: int = 0,
) -> ModuleType:
    """The import statement of the user's module `importer`: its neighbours come first."""
    package, top = importer.partition(".")[0], name.partition(".")[0]
    # A clients.py that says `from clients import ...` means the installed one. A package that
    # says `from nets.resnet import ...` in its own __init__.py means itself.
    itself = importer == f"{package}.{top}" and not hasattr(sys.modules[importer], "__path__")
    if level == 0 and not itself and is_neighbour(_folders[package], top):
        module = builtins.__import__(f"{package}.{name}", globals, locals, fromlist or ())
        if not fromlist:
            return sys.modules[f"{package}.{top}"]
        # Beside a clients.py, `from clients import HonestClient` can only mean ours.
        if top not in OURS or all(hasattr(module, key) or key == "*" for key in fromlist):
            return module
    return builtins.__import__(name, globals, locals, fromlist or (), level)
