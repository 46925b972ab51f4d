"""Declares settings: each has a default, a validation rule, and attributes for resume and export.

The constructors are named for the values that they accept, so that a declaration reads as
`"width": shaping(positive(32))`.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from typing import Any

from ml_collections import ConfigDict

from ufc_jax.settings.registry import Registry

Section = Mapping[str, Any]  # its values are Settings, plain defaults, or nested sections


@dataclasses.dataclass(frozen=True)
class Setting:
    """The declaration of one config key.

    Attributes:
        default: The default value, or a type if the setting is unset by default.
        requirement: Completes the error message "KEY must be ...".
        is_valid: Whether a value meets `requirement`.
        is_fixed: Whether a stage resumes only with the value that it started with.
        affects_shapes: Whether the model in `init_from` must have the same value.
        is_private: Whether the value may be a path, which exports replace with `default`.
        public_prefixes: Prefixes of private values that exports preserve.
        is_start_fraction: Whether it is the fraction of the steps after which a loss is enabled.
        inherits_from: The key whose value this setting takes unless it is set explicitly.
        registry: The registry in which the value, or each of its items, must be a name.
        enabled_by: The key in the same section without which this setting has no effect.
    """

    default: Any
    requirement: str = ""
    is_valid: Callable[[Any], bool] = lambda _: True
    is_fixed: bool = True
    affects_shapes: bool = False
    is_private: bool = False
    public_prefixes: tuple[str, ...] = ("builtin://",)
    is_start_fraction: bool = False
    inherits_from: str = ""
    registry: Registry | None = None
    enabled_by: str = ""


def positive(default: float | type) -> Setting:
    """Declares a number that must be above 0.

    Args:
        default: The default value, or `int` or `float` to leave the setting unset by default.

    Returns:
        The declaration, for a stage's `settings`.
    """
    return Setting(default, "above 0", lambda value: value > 0)


def at_least(minimum: float, default: float) -> Setting:
    return Setting(
        default, f"a number from {minimum} up", lambda value: minimum <= value < math.inf
    )


def non_negative(default: float) -> Setting:
    return at_least(0, default)


def unit_interval(default: float) -> Setting:
    return Setting(default, "between 0 and 1", lambda value: 0 <= value <= 1)


def start_fraction(default: float) -> Setting:
    return replace_attributes(unit_interval(default), is_start_fraction=True)


def multiple_of(factor: int, default: int) -> Setting:
    requirement = f"a multiple of {factor} above 0"
    return Setting(default, requirement, lambda value: value > 0 and value % factor == 0)


def one_of(*choices: str) -> Setting:
    """Declares a choice among `choices`, of which the first is the default."""
    return Setting(choices[0], f"one of {choices}", lambda value: value in choices)


def tuple_of(default: tuple, item: Setting, count: int = 0) -> Setting:
    """Declares a tuple of `count` values, or by default one or more, that `item` validates."""

    def is_valid(values: tuple) -> bool:
        return len(values) == (count or len(values) or 1) and all(map(item.is_valid, values))

    return Setting(default, f"{count or 'one or more'} values, each {item.requirement}", is_valid)


def registry_key(registry: Registry, default: str | tuple[str, ...]) -> Setting:
    return Setting(default, registry=registry)


def private_path(default: str = "", **attributes: Any) -> Setting:
    return Setting(default, is_private=True, **attributes)


def replace_attributes(declaration: Any, **attributes: Any) -> Any:
    """Sets `attributes` on a `Setting`, a plain default, or every setting in a section."""
    if isinstance(declaration, Mapping):
        return {key: replace_attributes(value, **attributes) for key, value in declaration.items()}
    setting = declaration if isinstance(declaration, Setting) else Setting(declaration)
    return dataclasses.replace(setting, **attributes)


def mark_mutable(declaration: Any) -> Any:
    """Allows a setting, or every setting in a section, to change when a stage resumes."""
    return replace_attributes(declaration, is_fixed=False)


def shaping(declaration: Any) -> Any:
    """Marks settings that determine the shapes of a stage's weights.

    `init_from` rejects a model that has other values for them.

    Args:
        declaration: A `Setting`, a plain default, or a dict of those.

    Returns:
        The marked `Setting`, or a dict of them.
    """
    return replace_attributes(declaration, affects_shapes=True)


def inherit_settings(parent_key: str, section: Section) -> dict[str, Any]:
    """Redeclares `section`, so that each setting defaults to its value under `parent_key`."""
    return {
        key: inherit_settings(f"{parent_key}.{key}", value)
        if isinstance(value, Mapping)
        else replace_attributes(value, inherits_from=f"{parent_key}.{key}")
        for key, value in section.items()
    }


def flatten_config(section: ConfigDict | Section, prefix: str = "") -> dict[str, Any]:
    """Returns every leaf of `section` by its dotted key."""
    leaves: dict[str, Any] = {}
    for key, value in section.items():
        is_section = isinstance(value, ConfigDict | Mapping)
        leaves |= flatten_config(value, f"{prefix}{key}.") if is_section else {prefix + key: value}
    return leaves


def unflatten_config(values: Mapping[str, Any]) -> dict[str, Any]:
    """Inverts `flatten_config`."""
    root: dict[str, Any] = {}
    for key, value in values.items():
        *parents, name = key.split(".")
        reduce(lambda section, parent: section.setdefault(parent, {}), parents, root)[name] = value
    return root


def select_enabled_settings(
    settings: Mapping[str, Setting], values: Mapping[str, Any]
) -> dict[str, Setting]:
    """Drops the `settings` whose `enabled_by` key is false in `values`."""
    return {
        key: setting
        for key, setting in settings.items()
        if not setting.enabled_by or values[f"{key.rpartition('.')[0]}.{setting.enabled_by}"]
    }


def to_name_tuple(value: str | tuple[str, ...]) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else value


def find_rule_violations(
    settings: Mapping[str, Setting], values: Mapping[str, Any]
) -> Iterator[str]:
    """Yields an error message for each of `values` that its declaration in `settings` rejects."""
    for key, setting in settings.items():
        if (value := values.get(key)) is None:
            continue
        if (registry := setting.registry) is not None:
            if not all(name in registry for name in to_name_tuple(value)):
                yield f"{key} takes names from {[*registry]}, not {value!r}."
            continue
        try:
            is_valid = setting.is_valid(value)
        except TypeError:  # such as a string in a tuple of numbers
            is_valid = False
        if not is_valid:
            yield f"{key} must be {setting.requirement}, not {value!r}."


def select_dataclass_fields(cls: type, section: ConfigDict | Section) -> dict[str, Any]:
    """Returns the settings in `section` that are fields of the dataclass `cls`."""
    names = (field.name for field in dataclasses.fields(cls))
    return {name: section[name] for name in names if name in section}
