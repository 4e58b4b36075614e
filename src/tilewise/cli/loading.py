"""The user's functions, models and files, from how the command line names them."""

import importlib
import importlib.util
import os
import sys
from functools import cache, reduce
from pathlib import Path
from typing import Any

import cloudpickle

from tilewise.models.files import NEEDS
from tilewise.storage.listing import matching


def load_model(text: str) -> Any:
    """A file of weights stays a path."""
    return text if Path(text).suffix.lower() in NEEDS else load_function("--model", text)


def load_function(flag: str, text: str) -> Any:
    where, _, name = text.rpartition(":")
    if not (where and name):
        files = ", a .onnx file or a .pt2 file from torch.export" if flag == "--model" else ""
        raise ValueError(f"{flag} {text!r} is not module:name or file.py:name{files}.")
    try:
        is_file = where.lower().endswith(".py")
        module = _run_file(Path(where).expanduser().resolve()) if is_file else _import(where)
    except Exception as error:
        error.add_note(f"Raised while importing {where}, for {flag}.")
        raise
    try:
        found = reduce(getattr, name.split("."), module)
    except AttributeError:
        names = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise ValueError(f"{where} has no {name!r}. It has {names[:20]}.") from None
    if isinstance(found, type) or not callable(found):
        kind = "a class" if isinstance(found, type) else f"a {type(found).__name__}"
        raise TypeError(f"{flag} {text} is {kind}. Name a function, or a model that is ready to call.")
    return found


def _import(name: str) -> Any:
    sys.path.append(os.getcwd())
    return importlib.import_module(name)


@cache
def _run_file(path: Path) -> Any:
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist.")
    name = f"_tilewise_user_{len(sys.modules)}"
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    module = sys.modules[name] = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, loader))
    module.__file__ = str(path)
    sys.path.append(str(path.parent))
    loader.exec_module(module)
    cloudpickle.register_pickle_by_value(module)  # Workers cannot import it by that name.
    return module


def find_files(patterns: tuple[str, ...]) -> list[Path]:
    """The files that these paths, folders and globs name, sorted. A folder's own name is never a pattern."""
    found: set[Path] = set()
    for text in patterns:
        if not (files := [path for path in matching(text, "**/*") if path.is_file()]):
            raise FileNotFoundError(f"No file matches {text!r}. For a TFDS dataset, write tfds:NAME.")
        found.update(files)
    return sorted(found)
