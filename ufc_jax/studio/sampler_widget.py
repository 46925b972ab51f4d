"""The server's part of the sampler widget: a list of names and a guidance field.

A PNG records the sampler's settings, which have to be mapped back to those two fields.
"""

from typing import Any

from ufc_jax.contracts.image_writer import to_json_value
from ufc_jax.contracts.model import Model

SAMPLER, GUIDANCE = "sampler", "guidance"


class SamplerWidget:
    def __init__(self, model: Model) -> None:
        # The empty name selects the config's sampler.
        names = ["", *model.controls[SAMPLER].choices] if SAMPLER in model.controls else []
        records = {x: to_json_value(model.request(sampler=x).controls.get(SAMPLER)) for x in names}
        self.records = {name: x for name, x in records.items() if isinstance(x, dict)}
        self.default_guidance = {name: x.get(GUIDANCE, "") for name, x in self.records.items()}

    def restore_values(self, record: dict[str, Any]) -> dict[str, str]:
        """Returns the fields that reproduce `record`. Raises LookupError if no sampler matches."""
        guidance = record[GUIDANCE]
        matches = [
            name
            for name, settings in self.records.items()
            if settings | record == settings | {GUIDANCE: guidance}
        ]
        if exact_matches := [x for x in matches if self.default_guidance[x] == guidance]:
            return {SAMPLER: exact_matches[0]}
        return {SAMPLER: matches[0], GUIDANCE: str(guidance)}
