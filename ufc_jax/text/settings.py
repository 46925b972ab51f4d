"""The `text` section of a config."""

from ufc_jax.settings.rules import positive, private_path

TEXT_SETTINGS = {
    "vocabulary": positive(32_000),
    "length": positive(50),
    "encoder": private_path(public_prefixes=("hf://",)),
}
