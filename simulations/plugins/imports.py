"""Which of the user's own modules a Python file imports, at any depth. Nothing is run."""

import ast
import fnmatch
import hashlib
import importlib.util
import pkgutil
import sysconfig
from collections.abc import Collection, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

OURS = ("fl_robust", "strategies", "clients", "simulations")
OUR_FOLDER = Path(__file__).resolve().parents[2]

_LIBRARIES = (Path(sysconfig.get_path("stdlib")).resolve(), *(OUR_FOLDER / name for name in OURS))
_NEVER_RUN = ("__name__ == '__main__'", "TYPE_CHECKING", "typing.TYPE_CHECKING")


def digest(file: Path) -> str:
    """Hash a text file, whatever its line endings. One that is gone has the empty digest."""
    if not file.is_file():
        return ""
    return hashlib.sha256(b"\n".join(file.read_bytes().splitlines())).hexdigest()


def is_installed(path: str | Path) -> bool:
    """Tell whether a path lies in Python's library, an installed package, or fl-robust."""
    path = Path(path).resolve()
    in_package = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return in_package or any(map(path.is_relative_to, _LIBRARIES))


def is_neighbour(folder: Path, name: str) -> bool:
    """Tell whether `import name` in a user's file means a module in its own `folder`."""
    if folder == OUR_FOLDER and name in OURS:
        return False
    if (folder / f"{name}.py").is_file() or (folder / name / "__init__.py").is_file():
        return True
    # As in a script, a folder with no __init__.py gives way to a real package.
    spec = _top(name, ()) if (folder / name).is_dir() else None
    return spec is not None and not spec.has_location


def imported_files(file: Path, installed: Collection[str] = ()) -> dict[str, Path]:
    """Return the files by their modules' names. A neighbour's name begins with a dot.

    Imports inside functions count. So does `import_module`, with all the modules that a computed
    name could match. Installed packages are left out, except for those named in `installed`.
    """
    found: dict[str, Path] = {}
    waiting = [(file, ".")]
    while waiting:
        source, package = waiting.pop()
        for name, by_statement in _names_in(source, package):
            top = name.partition(".")[0]
            if top and by_statement and package[:1] == "." and is_neighbour(file.parent, top):
                name = f".{name}"
            for module, spec in _specs(name, file.parent, installed):
                path = Path(spec.origin or "")
                if path.suffix == ".py" and path != file and module not in found:
                    found[module] = path
                    is_package = spec.submodule_search_locations is not None
                    waiting.append((path, module if is_package else _parent(module)))
    return found


def _parent(module: str) -> str:
    return module.rpartition(".")[0] or "." * module.startswith(".")


def _names_in(source: Path, package: str) -> Iterator[tuple[str, bool]]:
    """Yield each name that a file may import, and whether an import statement names it."""
    try:
        nodes: list[ast.AST] = [ast.parse(source.read_bytes())]
    except (SyntaxError, ValueError):  # running it will say where
        return
    for node in nodes:
        skipped = isinstance(node, ast.If) and ast.unparse(node.test) in _NEVER_RUN
        nodes += getattr(node, "orelse", ()) if skipped else ast.iter_child_nodes(node)
        match node:
            case ast.Import(names=names):
                yield from ((alias.name, True) for alias in names)
            case ast.ImportFrom(module=module, names=names, level=level):
                base = _absolute("." * level + (module or ""), package).removesuffix(".")
                yield from ((f"{base}.{alias.name}", True) for alias in names)
            case ast.Call(func=ast.Name(id=called) | ast.Attribute(attr=called), args=[first, *_]):
                if called in ("import_module", "__import__"):
                    yield _absolute(_pattern(first), package), called == "__import__"


def _absolute(name: str, package: str) -> str:
    level = len(name) - len(name.lstrip("."))
    for _ in range(level - 1):
        package = _parent(package)
    return f"{package.removesuffix('.')}.{name[level:]}" if level else name


def _pattern(node: ast.expr) -> str:
    """Return a module's name, with * for what is computed."""
    match node:
        case ast.Constant(value=str(text)):
            return text
        case ast.JoinedStr(values=parts):
            return "".join(map(_pattern, parts))
        case ast.BinOp(left=left, op=ast.Add(), right=right):
            return _pattern(left) + _pattern(right)
    return "*"


def _specs(name: str, folder: Path, installed: Collection[str]) -> list[tuple[str, ModuleSpec]]:
    """Find a module and the packages above it. A pattern at the top matches within `folder`."""
    found, level = [], [("." * name.startswith("."), [str(folder)])]
    for part in filter(None, name.split(".")):
        below = []
        for prefix, places in level:
            listed = (module.name for module in pkgutil.iter_modules(places))
            for child in fnmatch.filter(listed, part) if "*" in part else [part]:
                spec = PathFinder.find_spec(child, places) if prefix else _top(child, installed)
                if spec:
                    found.append((prefix + child, spec))
                    below.append((f"{prefix}{child}.", [*(spec.submodule_search_locations or ())]))
        level = below
    return found


def _top(name: str, installed: Collection[str]) -> ModuleSpec | None:
    try:
        spec = importlib.util.find_spec(name)
    except ValueError:  # a module with no spec, such as __main__
        return None
    places = spec and ([spec.origin] if spec.has_location else spec.submodule_search_locations)
    own = places and (name in installed or not any(is_installed(str(place)) for place in places))
    return spec if own else None
