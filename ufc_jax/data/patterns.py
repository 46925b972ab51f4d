"""Shell-style brace and glob patterns."""

import re
from collections.abc import Callable

import bracex
from wcmatch import glob

from ufc_jax.errors import UserError

GLOB_CHARACTERS = re.compile(r"[*?\[{]")
MAX_EXPANDED_NAMES = 10**6


def expand_braces(pattern: str) -> list[str]:
    """Expands ranges and alternatives, as in "{08..10}.tar" and "{a,b}.tar"."""
    try:
        return bracex.expand(pattern.replace("\\", "/"), limit=MAX_EXPANDED_NAMES)
    except bracex.ExpansionLimitException:
        raise UserError(f"{pattern} expands to more than {MAX_EXPANDED_NAMES:,} names.") from None


def compile_globs(globs: list[str], at_any_depth: bool = False) -> Callable[[str], bool]:
    """Returns a predicate that is true if a path or one of its parent directories matches.

    `at_any_depth` does not apply to a glob that begins with "/".
    """
    if not globs:
        return lambda _: False
    # A set, because a range of shards can expand to a million literal names.
    literals = {pattern.strip("/") for pattern in globs}
    patterns = [*filter(GLOB_CHARACTERS.search, literals)]
    patterns += [f"**/{x.strip('/')}" for x in globs if at_any_depth and not x.startswith("/")]
    patterns += [f"{pattern}/**" for pattern in patterns]
    compiled = glob.compile(patterns, flags=glob.GLOBSTAR | glob.DOTGLOB | glob.FORCEUNIX, limit=0)

    def is_match(path: str) -> bool:
        parents = (path[: slash.start()] for slash in re.finditer("/", path))
        return path in literals or compiled.match(path) or not literals.isdisjoint(parents)

    return is_match
