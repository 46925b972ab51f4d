"""Sampler settings and the registry of named samplers. This module does not import JAX."""

import ast
import dataclasses
import inspect
import re
from collections.abc import Callable
from typing import Any

from ml_collections import ConfigDict

from ufc_jax.errors import UserError, raise_problems
from ufc_jax.settings.registry import Registry
from ufc_jax.settings.rules import (
    find_rule_violations,
    non_negative,
    one_of,
    positive,
    unit_interval,
)

# The config's `sampler` section. Its defaults are those of "balanced".
SAMPLER_SETTINGS = {
    "iterations": positive(4),
    "candidates": positive(1),
    "first_ratio": unit_interval(1.0),
    "last_ratio": unit_interval(0.25),
    "relevance_weight": unit_interval(0.5),
    "patience": non_negative(0),
    "keep": one_of("fixed order", "proportional", "softmax", "most probable"),
    "temperature": positive(0.7),
    "guidance": non_negative(1.5),
    "best_of": positive(1),
    "min_p": unit_interval(0.1),
}
SETTING_SEPARATOR = re.compile(r",\s*(?=\w+\s*=)")  # not the commas of a tuple


def _validate_settings(settings: dict[str, Any]) -> None:
    raise_problems(
        [f"The sampler's {problem}" for problem in find_rule_violations(SAMPLER_SETTINGS, settings)]
    )


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Settings of progressive non-autoregressive generation (PNAG, section 3.5 of UFC-BERT).

    Each iteration masks some tokens in several ways, selects the candidate with the highest
    score, and samples its masked tokens again. The defaults are the paper's.

    Attributes:
        iterations: The maximum number of iterations (T in the paper), 1 or more.
        candidates: The number of masks that each iteration scores (B), 1 or more.
        first_ratio: The mask ratio at the start of the linear schedule (alpha), from 0 to 1.
            The first iteration always masks every free token.
        last_ratio: The mask ratio of the last iteration (beta), from 0 to 1.
        relevance_weight: The weight of relevance in a candidate's score (sigma), from 0 to 1.
            Fidelity has the remainder. It is taken as 0 without text and references.
        patience: How many iterations without a better score stop the loop, which then returns
            the best iteration. 0 runs every iteration and returns the last.
        keep: The unmasking order, which selects the tokens that stay unmasked. "proportional"
            samples them in proportion to their probabilities, and "softmax" to the softmax of
            those; "most probable" is greedy; "fixed order" follows one random permutation.
            A function `keep(probabilities, noise)` returns each token's priority, and the highest
            stay. All three arrays are [rows, columns]; `noise` is new standard Gumbel noise.
        temperature: The divisor of the logits, above 0.
        guidance: The scale of classifier-free guidance, 0 or more. 0 turns it off.
        best_of: How many images are sampled for each result, 1 or more. The one with the highest
            score is returned.
        min_p: Excludes codes whose probability before guidance is below this fraction of the
            highest, from 0 to 1.
        schedule: A function `schedule(progress)` that replaces the linear schedule. It maps the
            fraction of iterations completed to the fraction of free tokens to mask, from 0 to 1.

    Raises:
        UserError: If a setting is outside its range.
    """

    iterations: int = 10
    candidates: int = 5
    first_ratio: float = 0.8
    last_ratio: float = 0.2
    relevance_weight: float = 0.5
    patience: int = 3
    keep: str | Callable[[Any, Any], Any] = "proportional"
    temperature: float = 1.0
    guidance: float = 0.0
    best_of: int = 1
    min_p: float = 0.0
    schedule: Callable[[Any], Any] | None = None

    def __post_init__(self) -> None:
        _validate_settings(vars(self) | ({"keep": None} if callable(self.keep) else {}))
        if not (self.schedule is None or callable(self.schedule)):
            raise UserError(f"The sampler's schedule must be a function, not {self.schedule!r}.")


@dataclasses.dataclass(frozen=True)
class FunctionSampler:
    """A user's `function(predict, key, preserved, **settings)`, which returns one image's codes.

    Attributes:
        function: It also receives `grid_shape`, (rows, columns), if it has that parameter.
        guidance: The scale of the classifier-free guidance that `predict` applies, 0 or more.
        settings: The function's keyword arguments, as hashable (name, value) pairs.
    """

    function: Callable[..., Any]
    guidance: float = 0.0
    settings: tuple[tuple[str, Any], ...] = ()

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise UserError(
                f"sampler must be a name, a Sampler or a function, not {self.function!r}."
            )
        _validate_settings(vars(self))


AnySampler = Sampler | FunctionSampler


def make_mnag_sampler(iterations: int = 10) -> Sampler:
    """Returns Mask-Predict, which masks the least probable tokens on a linear schedule."""
    return Sampler(iterations, 1, 1.0, 1 / iterations, patience=0, keep="most probable")


def make_guided_sampler(iterations: int, **settings: Any) -> Sampler:
    """Returns a sampler that samples each token once, in a random order, with guidance."""
    return dataclasses.replace(
        make_mnag_sampler(iterations), keep="fixed order", guidance=1.5, **settings
    )


def make_negatives_sampler(stage_config: ConfigDict) -> Sampler:
    """Returns the sampler that generates the fidelity estimator's negatives."""
    return dataclasses.replace(
        make_mnag_sampler(stage_config.negative_iterations),
        keep=stage_config.negative_keep,
        temperature=stage_config.negative_temperature,
    )


SAMPLERS: Registry[Sampler | Callable] = Registry(
    "sampler",
    {
        "balanced": make_guided_sampler(4, temperature=0.7, min_p=0.1),
        "guided": make_guided_sampler(8, temperature=0.7, min_p=0.1),
        "varied": make_guided_sampler(8, best_of=3),
        "fast": make_guided_sampler(3, temperature=0.7),
        "pnag": Sampler(),
        "mnag": make_mnag_sampler(),
    },
)


def _parse_setting(assignment: str, defaults: dict[str, Any]) -> tuple[str, Any]:
    """Parses "name=value". The value has the type of its default, if there is one."""
    name, _, text = map(str.strip, assignment.partition("="))
    if name not in defaults:
        raise UserError(f"The sampler has no setting {name!r}. Its settings are {[*defaults]}.")
    try:
        value = ast.literal_eval(text.capitalize() if text in ("true", "false") else text)
        hash(value)  # a sampler is a static argument of `jax.jit`
    except ValueError, SyntaxError, TypeError:
        value = text
    default = defaults[name]
    if isinstance(default, str):
        return name, text
    if isinstance(default, float) and isinstance(value, int):
        return name, float(value)
    if isinstance(default, int | float | tuple) and type(value) is not type(default):
        raise UserError(f"The sampler's {name} takes a value like {default!r}, not {text!r}.")
    return name, value


def _parse_sampler(text: str) -> AnySampler:
    name, _, suffix = text.partition(":")
    sampler, assignments = SAMPLERS[name], SETTING_SEPARATOR.split(suffix) if suffix else []
    if isinstance(sampler, Sampler):
        defaults = {key: setting.default for key, setting in SAMPLER_SETTINGS.items()}
        return dataclasses.replace(
            sampler, **dict(_parse_setting(x, defaults) for x in assignments)
        )
    parameters = [*inspect.signature(sampler).parameters.values()][3:]
    defaults = {x.name: x.default for x in parameters if x.name != "grid_shape"}
    return FunctionSampler(
        sampler, settings=tuple(_parse_setting(x, defaults) for x in assignments)
    )


def make_sampler(value: str | AnySampler | Callable, guidance: float | None = None) -> AnySampler:
    """Converts any value of `sampler=` or `--sampler` to a sampler.

    Args:
        value: A `Sampler`, a function, or a registered name. Settings may follow the name, as in
            "pnag:candidates=10,temperature=0.7": fields of a `Sampler`, or keyword arguments
            of a function.
        guidance: Replaces the sampler's guidance scale, unless it is None.

    Returns:
        A hashable sampler.

    Raises:
        UserError: If the name or a setting is unknown, or a value is invalid.
    """
    sampler = _parse_sampler(value) if isinstance(value, str) else value
    sampler = sampler if isinstance(sampler, AnySampler) else FunctionSampler(sampler)
    return sampler if guidance is None else dataclasses.replace(sampler, guidance=guidance)
