"""Builds configs from the defaults, a config file or a stored run, and --config.KEY=VALUE flags."""

import ast
import difflib
import importlib.resources
import json
import operator
import os
from collections.abc import Iterator, Sequence
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ml_collections import ConfigDict, config_dict

from ufc_jax.errors import UserError, convert_io_errors, raise_problems
from ufc_jax.filesystem import PathLike, expand_user, to_path
from ufc_jax.pipeline.stages import (
    DEFAULT_GENERATOR,
    STAGES,
    add_dependencies,
    get_final_stage,
    list_declarations,
)
from ufc_jax.settings import rules
from ufc_jax.settings.common import RUN_SETTINGS
from ufc_jax.settings.registry import get_user_origin, make_user_code_error, run_source
from ufc_jax.settings.rules import Setting, flatten_config

if TYPE_CHECKING:
    from ufc_jax.storage.runs import Run

FLAG_PREFIX = "--config."


def collect_settings() -> dict[str, Setting]:
    """Returns the declaration of every setting of the run and of each registered stage, by key."""
    stages = list_declarations()
    names = [DEFAULT_GENERATOR, *(name for stage in stages for name in (stage.name, stage.alias))]
    generator = rules.mark_mutable(rules.one_of(*dict.fromkeys(filter(None, names))))
    settings = flatten_config(rules.replace_attributes({"generator": generator, **RUN_SETTINGS}))
    return reduce(operator.or_, (stage.get_declared_settings() for stage in stages), settings)


def _resolve_key(config: ConfigDict, key: str) -> tuple[ConfigDict, str]:
    """Returns the section that contains the dotted `key`, and the key's last component."""
    *parents, name = key.split(".")
    return reduce(operator.getitem, parents, config), name


def defaults() -> ConfigDict:
    """Returns a config with the default of every setting, at the papers' model sizes.

    Returns:
        A locked config, so that setting a misspelled key is an error.
    """
    settings = collect_settings()
    values = {
        key: config_dict.placeholder(item.default) if type(item.default) is type else item.default
        for key, item in settings.items()
    }
    config = ConfigDict(rules.unflatten_config(values))
    for key, setting in settings.items():
        if setting.inherits_from:
            section, name = _resolve_key(config, key)
            parent_section, parent_name = _resolve_key(config, setting.inherits_from)
            section[name] = parent_section.get_oneway_ref(parent_name)
    return config.lock()


def find_invalid_settings(config: ConfigDict) -> Iterator[str]:
    """Yields an error message for each setting that violates its rule or cannot be stored."""
    values = flatten_config(config)
    # A pretrained stage's network is its source's, which need not be one that we can configure.
    ignored = tuple(f"{name}.network." for name in STAGES if values.get(f"{name}.pretrained"))
    checked = {key: value for key, value in values.items() if not key.startswith(ignored)}
    yield from rules.find_rule_violations(collect_settings(), checked)
    for key, value in values.items():
        try:
            json.dumps(value)
        except TypeError:
            yield f"{key} must be text, a number or a tuple of them, not {type(value).__name__}."


def raise_setting_problems(problems: Sequence[str]) -> None:
    """Raises `problems`, except duplicates that a stage has inherited with another's settings."""
    inheritances = {
        (key.split(".")[0] + ".", setting.inherits_from.split(".")[0] + ".")
        for key, setting in collect_settings().items()
        if setting.inherits_from
    }
    duplicates = {
        problem.replace(parent, child)
        for child, parent in inheritances
        for problem in problems
        if parent in problem
    }
    raise_problems([problem for problem in problems if problem not in duplicates])


def find_user_imports(config: ConfigDict) -> dict[str, str]:
    """Returns the module or file that defines each user component in `config`, by name."""
    components: dict[str, object] = {name: STAGES[name] for name in STAGES if name in config}
    values = flatten_config(config)
    for key, setting in collect_settings().items():
        if setting.registry is not None:
            names = rules.to_name_tuple(values.get(key, ()))
            components |= {name: setting.registry[name] for name in names}
    return {name: origin for name, item in components.items() if (origin := get_user_origin(item))}


def _parse_flag_value(config: ConfigDict, key: str, text: str) -> Any:
    """Converts `text` to the type of the setting `key`."""
    if key not in (values := flatten_config(config)):
        hints = (f" Did you mean {name}?" for name in difflib.get_close_matches(key, values, n=1))
        raise UserError(f"Unknown config key {key}.{''.join(hints)}")
    section, name = _resolve_key(config, key)
    value_type = section.get_type(name) if section[name] is None else type(section[name])
    try:
        if value_type is bool:
            return {"true": True, "1": True, "false": False, "0": False}[text.lower()]
        if value_type in (str, int, float):
            return value_type(text)
        value = ast.literal_eval(text)
        is_sequence = value_type in (tuple, list)
        return value_type([value] if isinstance(value, str) else value) if is_sequence else value
    except KeyError, ValueError, SyntaxError, TypeError:
        example = {int: 1, bool: True}.get(value_type) if section[name] is None else section[name]
        raise UserError(f"{key} takes a value like {example!r}, not {text!r}.") from None


def apply_flags(config: ConfigDict, flags: Sequence[str]) -> ConfigDict:
    """Sets each --config.KEY=VALUE in `config`, and returns it."""
    arguments, problems = iter(flags), []
    for flag in arguments:
        if not flag.startswith(FLAG_PREFIX):
            problems.append(f"There is no flag {flag}. Give settings as {FLAG_PREFIX}KEY=VALUE.")
            continue
        key, separator, text = flag.removeprefix(FLAG_PREFIX).partition("=")
        try:
            value = _parse_flag_value(config, key, text if separator else next(arguments, ""))
            config.update_from_flattened_dict({key: value})
        except UserError as error:
            problems.append(str(error))
    if problems:
        raise_setting_problems([*problems, *find_invalid_settings(config)])
    return config


def open_model_run(path: PathLike) -> Run:
    """Opens a workdir, an export or WORKDIR/STAGE, with a complete config that describes it.

    Settings that are newer than the run get their defaults. For WORKDIR/STAGE, `generator` names
    that stage.
    """
    from ufc_jax.storage.opening import is_workdir, open_run  # imports JAX

    directory = to_path(path)
    if directory.name in STAGES and is_workdir(directory.parent) and not is_workdir(directory):
        (run := open_run(directory.parent, defaults())).config.generator = directory.name
    else:
        run = open_run(path, defaults())
    # The record is authoritative: a pretrained stage has its source's network, not the config's.
    for cls in add_dependencies(run.config, [get_final_stage(run.config)]):
        if "network" in (section := run.config[cls.name]) and (record := run.find_record(cls.name)):
            keys = {*flatten_config(section.network, f"{cls.name}.network.")} & {
                *record["settings"]
            }
            run.config.update_from_flattened_dict({key: record["settings"][key] for key in keys})
    return run


def load_stored_config(path: PathLike, flags: Sequence[str] = ()) -> ConfigDict:
    """Returns the config of the run or export at `path`, with `flags` applied."""
    return apply_flags(open_model_run(path).config, flags)


@convert_io_errors()
def load_config(name: PathLike, flags: Sequence[str] = ()) -> ConfigDict:
    """Loads a config from a file, from the package, or from a trained model.

    Args:
        name: In order of precedence: a Python file that defines `get_config()`; the name of a
            config in the package, such as "quickstart"; or a workdir, an export or
            `hf://org/name`, whose stored settings are returned.
        flags: Overrides in the form `--config.KEY=VALUE`.

    Returns:
        The config, which the caller may modify.

    Raises:
        UserError: If `name` does not exist or fails to run, or a flag is invalid.
    """
    name, files = os.fspath(name), importlib.resources.files("ufc_jax.configs").iterdir()
    packaged = {Path(file.name).stem: Path(str(file)) for file in files if file.name[0] != "_"}
    if not (path := expand_user(name)).is_file():
        path = packaged.get(name.removeprefix("configs/").removesuffix(".py"), path)
    if path.is_dir() or "://" in name:
        return load_stored_config(name, flags)
    if not path.is_file():
        raise UserError(f"{name} does not exist. The package has {', '.join(sorted(packaged))}.")
    if not callable(get_config := run_source(str(path)).get("get_config")):
        raise UserError(f"{path} is not a config file: it has no get_config().")
    try:
        config = get_config()
    except Exception as error:  # usually an unknown key
        raise make_user_code_error(str(path), error) from error
    if not isinstance(config, ConfigDict) or "generator" not in config:
        raise UserError(f"get_config() in {path} must return a config that began as defaults().")
    return apply_flags(config, flags)
