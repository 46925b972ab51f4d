"""Keeps libraries from importing slow optional packages that this project does not use."""

import contextlib
import sys
from collections.abc import Iterator
from types import SimpleNamespace


@contextlib.contextmanager
def block_import(name: str) -> Iterator[None]:
    """Makes `import name` raise ImportError inside the block, unless it is already imported."""

    def find_spec(module_name: str, *_: object) -> None:
        if module_name == name:
            raise ModuleNotFoundError(f"{name} is blocked", name=name)

    # A None in sys.modules would not do: Cython's import returns it as the module.
    sys.meta_path.insert(0, finder := SimpleNamespace(find_spec=find_spec))
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
