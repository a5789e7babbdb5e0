"""Cache keys that change with every edit that could change a result.

A key covers all that is reachable from its objects: arguments, attributes, closures, globals and imports. The
library's code and the user's, including notebook cells, is hashed by its bytecode, so comments and docstrings have no
effect. An installed package is hashed by name and version, and a `Path` by its file's content. A class may define
`__cache_key__` to return the only data of an instance that matters.
"""

import dis
import hashlib
import json
import sys
from collections.abc import Iterator
from functools import cache, cached_property
from importlib.metadata import version
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

NUMERICAL_PACKAGES = ("numpy", "scipy", "numba", "torch", "timm", "scikit-image", "pillow")


def hash_settings(*settings: object) -> str:
    """Return a 16-digit hash of the JSON form of `settings`."""
    return hashlib.sha256(json.dumps(settings, sort_keys=True, default=repr).encode()).hexdigest()[:16]


def compute_cache_key(*objects: Any, weights: bool = True) -> str:
    """Return the key of `objects`. With `weights=False`, the values of trainable tensors are excluded."""
    hasher, global_hashes = ObjectHasher(weights), set()
    root_hash = hasher.hash_object(objects)
    while hasher.pending_globals:
        name, value = hasher.pending_globals.pop()
        global_hashes.add((name, hasher.hash_object(value)))
    return hash_settings(root_hash, sorted(global_hashes), _get_package_versions())


def hash_bytecode(function: Any) -> str:
    """Return a hash of the function's own bytecode, without the objects that it refers to."""
    return _disassemble(function.__code__)[0]


class ObjectHasher:
    """Hashes objects recursively. Globals are queued in `pending_globals`, which limits the recursion depth."""

    def __init__(self, include_weights: bool) -> None:
        self.include_weights = include_weights
        self.pending_globals: list[tuple[str, Any]] = []
        self.visited: dict[int, tuple[str, Any]] = {}  # id → (hash, object); the reference prevents reuse of the id

    def hash_object(self, obj: Any) -> str:
        if obj is None or isinstance(obj, str | bytes | int | float | np.generic):
            return repr(obj)
        if id(obj) not in self.visited:
            self.visited[id(obj)] = "cycle", obj
            hashes = [self.hash_object(part) for part in self._get_parts(obj)]
            if isinstance(obj, set | frozenset):
                hashes.sort()
            self.visited[id(obj)] = hashlib.sha256(" ".join(hashes).encode()).hexdigest(), obj
        return self.visited[id(obj)][0]

    def _get_parts(self, obj: Any) -> list[Any]:
        """Return the objects that determine the behaviour of `obj`."""
        if type(obj) in (tuple, list, set, frozenset):
            return [type(obj).__name__, *obj]
        if type(obj) is dict:  # torch keys a module's hooks by a process-wide counter, which is excluded
            return [(key, list(value.values()) if str(key).endswith("_hooks") else value) for key, value in obj.items()]
        if isinstance(obj, np.ndarray):
            content = obj.tolist() if obj.dtype.hasobject else hashlib.sha256(obj.tobytes()).hexdigest()
            return [str(obj.dtype), obj.shape, content]
        if "torch" in sys.modules and isinstance(obj, sys.modules["torch"].Tensor):
            include_values = self.include_weights or not obj.requires_grad
            return [str(obj.dtype), obj.requires_grad, obj.detach().cpu().double().numpy() if include_values else None]
        if isinstance(obj, Path):
            return [hash_file(obj) if obj.is_file() else obj.name]
        if isinstance(obj, ModuleType):
            return [obj.__name__]
        if isinstance(obj, type):
            return _get_class_parts(obj)
        if isinstance(obj, FunctionType):
            return self._get_function_parts(obj)
        if isinstance(obj, MethodType):
            return [obj.__func__, obj.__self__]
        if isinstance(obj, property | cached_property):
            return [obj.fget if isinstance(obj, property) else obj.func]
        if hasattr(obj, "__wrapped__"):  # a memoised or compiled function, or a static or class method
            return [obj.__wrapped__, getattr(obj, "targetoptions", {}).get("fastmath")]
        return _get_instance_parts(obj)

    def _get_function_parts(self, function: FunctionType) -> list[Any]:
        """Return the bytecode hash, closure and defaults, and queue the globals and module attributes in use."""
        closure = [cell.cell_contents for cell in function.__closure__ or ()]
        if not _is_editable(function.__globals__.get("__name__", "__main__")):
            return [*_identify_installed(function), closure]
        code_hash, names, global_names, imports = _disassemble(function.__code__)
        used_globals = [(name, function.__globals__[name]) for name in global_names if name in function.__globals__]
        imports = [resolve_name(name, function.__globals__.get("__package__")) for name in imports]
        imports = [name for name in imports if _is_editable(name) and find_spec(name.split(".")[0])]
        identifiers = [name for name in names if name.isidentifier()]
        modules = [__import__(name, fromlist=identifiers) for name in imports]  # `fromlist` loads named submodules
        modules += [value for value in [*dict(used_globals).values(), *closure] if isinstance(value, ModuleType)]
        for module in modules:  # submodules are appended during the iteration
            for name in names if _is_editable(module.__name__) else ():
                value = getattr(module, name, None)
                if isinstance(value, ModuleType) and value not in modules:
                    modules.append(value)
                elif value is not None and not isinstance(value, ModuleType) and not name.startswith("__"):
                    used_globals.append((f"{module.__name__}.{name}", value))
        self.pending_globals += [(f"{code_hash} {name}", value) for name, value in used_globals]
        return [code_hash, closure, function.__defaults__, function.__kwdefaults__]


def _get_class_parts(cls: type) -> list[Any]:
    """Return the name, bases, methods and class attributes."""
    if not _is_editable(cls.__module__):
        return _identify_installed(cls)
    parts = [cls.__name__, *cls.__bases__]
    for name, value in sorted(vars(cls).items()):
        is_member = isinstance(value, FunctionType) or not name.startswith(("__", "_abc_"))
        if is_member and name != "__annotate_func__":  # whose closure holds the class's docstring and line number
            parts.append((name, value))
    return parts


def _get_instance_parts(obj: Any) -> list[Any]:
    """Return the class and the pickled state, without the values of cached properties."""
    cls = type(obj)
    if hasattr(cls, "__cache_key__"):
        return [obj.__cache_key__()]
    try:
        reduced = obj.__reduce_ex__(4)
    except TypeError, ValueError, RuntimeError:  # not picklable: a lock, an open file or a C pointer, for example
        return [cls]
    if isinstance(reduced, str):
        return [cls, reduced]
    parts = [list(part) if isinstance(part, Iterator) else part for part in reduced]
    if len(parts) > 2 and isinstance(state := parts[2], dict):
        cached_names = [name for name in state if isinstance(getattr(cls, name, None), cached_property)]
        parts[2] = {name: state[name] for name in sorted(state) if name not in cached_names}
    return [cls, *parts]


@cache
def _disassemble(code: CodeType) -> tuple[str, list[str], list[str], list[str]]:
    """Return a hash of the bytecode, and its names, global names and imports, including those of nested functions."""
    operations: list[Any] = [code.co_varnames, code.co_argcount, code.co_exceptiontable]
    names = list(code.co_names)
    global_names: list[str] = []
    imports: list[str] = []
    instructions = list(dis.get_instructions(code))
    for i, instruction in enumerate(instructions):
        argument = instruction.argval
        if isinstance(argument, CodeType):
            argument, *nested_lists = _disassemble(argument)
            for outer, nested in zip((names, global_names, imports), nested_lists, strict=True):
                outer += nested
        elif instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            global_names.append(argument)
        elif instruction.opname == "IMPORT_NAME":
            relative_level = [earlier.argval for earlier in instructions[:i] if earlier.opname != "EXTENDED_ARG"][-2]
            imports.append("." * relative_level + argument)
        text = sorted(map(repr, argument)) if isinstance(argument, frozenset) else repr(argument)
        operations.append((instruction.opname, text))
    return hash_settings(operations), names, global_names, imports


@cache
def _is_editable(module_name: str) -> bool:
    """Return True for this library, a notebook or a user's module, and False for Python's or an installed package's."""
    package = module_name.split(".")[0]
    if package in ("hyperdn_lib", "__main__") or package in sys.stdlib_module_names:
        return package not in sys.stdlib_module_names
    location = repr(sys.modules.get(package) or find_spec(package))
    return not any(directory in location for directory in ("site-packages", "dist-packages"))


def _identify_installed(obj: Any) -> list[Any]:
    """Return the module, qualified name and package version of an installed function or class."""
    package = sys.modules.get(str(obj.__module__).split(".")[0])
    return [obj.__module__, obj.__qualname__, str(getattr(package, "__version__", ""))]


def hash_file(path: Path) -> str:
    """Return the SHA-256 of the file's content."""
    status = path.stat()
    return _hash_file(path.absolute(), (status.st_mtime_ns, status.st_ctime_ns, status.st_size))


@cache
def _hash_file(path: Path, status: tuple[int, ...]) -> str:
    """`status` changes with the file, which invalidates the memoised value."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@cache
def _get_package_versions() -> list[str]:
    return [version(package) for package in NUMERICAL_PACKAGES]
