"""What the page's controls hold: as it sends them, and as a saved result brings them back."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel, Field

from ufc_jax.contracts.control import Control
from ufc_jax.contracts.model import Model
from ufc_jax.contracts.saving import as_recorded

PICTURES, MAX_PICTURES, MAX_PROMPT = 4, 16, 2000
INPUT = re.compile(r"[0-9a-f]{12}\.png")  # the name of one that the studio has kept

Typed = str | list[str]  # as it would follow its flag
Samplers = dict[str, dict[str, Any]]


class Form(BaseModel):
    model: str = ""  # the identity of the one that the page was opened for
    step: str = ""
    text: str = ""
    seed: int = 0
    num: int = Field(PICTURES, ge=1, le=MAX_PICTURES)
    # A picture is its place among the request's files, or in the history its name among the inputs.
    controls: dict[str, Typed | None] = {}


def samplers_of(model: Model) -> Samplers:
    """As a PNG records each. "" is the config's own."""
    names = ["", *model.controls["sampler"].choices] if "sampler" in model.controls else []
    found = {x: model.request(sampler=x).controls.get("sampler") for x in names}
    return {k: x for k, sampler in found.items() if isinstance(x := as_recorded(sampler), dict)}


def _sampler(named: Samplers, recorded: dict[str, Any]) -> dict[str, Typed]:
    """One that has the recorded guidance as its own comes first."""
    guidance = recorded["guidance"]
    alike = [k for k, x in named.items() if x | recorded | {"guidance": 0} == x | {"guidance": 0}]
    if exact := [name for name in alike if named[name].get("guidance") == guidance]:
        return {"sampler": exact[0]}
    return {"sampler": alike[0], "guidance": str(guidance)}


def _typed(value: Any, control: type[Control]) -> str:
    if not control.is_picture:
        return ",".join(map(str, value)) if isinstance(value, list) else str(value)
    name, box = value if isinstance(value, list) else (value, ())
    if not INPUT.fullmatch(name):
        raise ValueError(name)
    return f"{name}@{','.join(str(int(x)) for x in box)}" if box else name


def _restored(model: Model, samplers: Samplers, name: str, value: Any) -> dict[str, Typed]:
    if name == "sampler" and isinstance(value, dict):
        return _sampler(samplers, value)
    control = model.controls[name]
    return {
        name: [_typed(x, control) for x in value] if control.max_count else _typed(value, control)
    }


def _whole(value: object, otherwise: int) -> int:
    return int(str(value)) if re.fullmatch("[0-9]{1,10}", str(value)) else otherwise


def recorded_form(
    model: Model, samplers: Samplers, text: Mapping[str, Any]
) -> tuple[Form, list[str], int | None]:
    """From a PNG's text, whatever wrote it. With what cannot be brought back, and its step."""
    try:
        settings = dict(json.loads(text["settings"]))
    except ValueError, TypeError, RecursionError:
        settings = {}
    num, place, step = (_whole(settings.pop(key, ""), -1) for key in ("num", "place", "step"))
    num, controls = max(num, place + 1, 1), dict[str, Typed | None]()

    def lost() -> Iterator[str]:
        if (maker := settings.pop("model", model.name)) != model.name:
            yield f"It was made by {maker}, and this is {model.name}."
        if num > MAX_PICTURES:
            yield f"It was one of {num:,} pictures, and the studio makes {MAX_PICTURES} at a time."
        for name, value in settings.items():
            try:
                controls.update(_restored(model, samplers, name, value))
            except LookupError, TypeError, ValueError, OverflowError:
                yield f"Its {name} cannot be brought back: {json.dumps(value, ensure_ascii=False)}"

    notes = [note[:MAX_PROMPT] for note in lost()]
    form = Form(
        text=str(text.get("prompt", ""))[:MAX_PROMPT],
        seed=_whole(text.get("seed"), 0),
        num=min(num, MAX_PICTURES),
        controls=controls,
    )
    return form, notes, step if step >= 0 else None
