"""Registries of the components that a config refers to by name, built in or user-defined."""

import importlib
import pkgutil
import runpy
import sys
import traceback
from collections import UserDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ufc_jax.errors import UserError
from ufc_jax.filesystem import expand_user

# Where each user component was defined, by name, according to the runs opened so far.
stored_origins: dict[str, str] = {}


def get_user_origin(component: object) -> str:
    """Returns the module or file that defines a user's component, or "" for a built-in one."""
    if (module := component.__module__) == "__main__":
        return Path(getattr(sys.modules[module], "__file__", "a notebook")).name
    return "" if module.startswith("ufc_jax.") else module


class Registry[T](UserDict[str, Any]):
    """A mapping from names to components. Looking up an unknown name raises `UserError`.

    Args:
        kind: What the components are called in error messages, such as "sampler".
        components: The built-in components. One given as "module:attribute" is imported on
            lookup, so that listing the names does not import JAX.
    """

    def __init__(self, kind: str, components: Mapping[str, T | str]) -> None:
        super().__init__(components)
        self.kind = kind

    def __getitem__(self, key: str) -> T:
        component = super().__getitem__(key)
        return pkgutil.resolve_name(component) if isinstance(component, str) else component

    def __missing__(self, name: str) -> T:
        raise UserError(
            f"There is no {self.kind} {name!r} among {[*self]}.\nImport"
            f" {stored_origins.get(name, 'the file that registers it')} first (on the command line,"
            " with --import)."
        )

    def register(self, component: T) -> T:
        """Adds a component. Use it as a decorator.

        Args:
            component: A class or function. Its key is its `name` attribute, or else its
                `__name__` in lower case.

        Returns:
            `component`, unchanged.

        Raises:
            UserError: If a built-in component has that name.
        """
        name = getattr(component, "name", None) or component.__name__.lower()  # type: ignore[attr-defined]
        if name in self and not get_user_origin(self[name]):
            raise UserError(f"ufc_jax has its own {self.kind} {name!r}. Give yours another name.")
        self[name] = component
        return component


def run_source(source: str) -> dict[str, Any]:
    """Runs the file, or imports the module, that `source` names. Returns its global variables."""
    try:
        if (path := expand_user(source)).is_file():
            return runpy.run_path(str(path), run_name=path.name)
        return vars(importlib.import_module(source))
    except UserError:
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and source.startswith(str(error.name)):
            raise UserError(f"{source} is not a file, and cannot be imported: {error}") from error
        raise make_user_code_error(source, error) from error


def make_user_code_error(source: str, error: Exception) -> UserError:
    """Wraps an `error` from the user's file `source`, with the number of the line that failed."""
    frames = traceback.extract_tb(error.__traceback__)
    user_frames = [frame for frame in frames if Path(frame.filename).stem == Path(source).stem]
    location = f" at line {user_frames[-1].lineno}" if user_frames else ""
    return UserError(f"{source!r} failed{location}: {type(error).__name__}: {str(error).strip()}")
