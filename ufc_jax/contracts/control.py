"""The base class of a control. Importing this module loads neither JAX nor NumPy."""

import numbers
import reprlib
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, ClassVar

from ufc_jax.errors import UserError

if TYPE_CHECKING:
    from PIL import Image

    from ufc_jax.contracts.probe import ControlProbe

Metrics = dict[str, float]
MetricColumn = tuple[str, str, int, int]  # key, heading, scale factor, decimal places


class Control:
    """An input of a model besides the prompt.

    A control is a subclass with class attributes and class methods. Its keyword argument, flag,
    prompt-table column, studio widget and PNG metadata all derive from these attributes.

    Attributes:
        name: The keyword argument of `Model.generate`.
        help: The description that `--help` and the studio show.
        parse: Converts a string to a value. A Python number is converted as its string would be.
        flag: The command-line flag without its dashes. Defaults to `name` with hyphens.
        aliases: Additional names of its column in a prompt table.
        choices: The valid values, if they can be listed.
        max_count: If positive, the value is a list of at most this many items.
        is_picture: Whether the value is an image, which a flag specifies as a path.
        is_prompt: Whether the value is text that the model tokenizes like a prompt.
        widget_type: The studio widget: "field", "sketch", "references" or "canvas".
        aligned_with: The name of the control whose image has the same size as this one's.
        requires: The names of the controls that must be passed with this one.
        conflicts_with: The names of the controls that cannot be passed with this one.
        required_columns: The dataset columns that training and evaluation read for it.
        metric_columns: The heading and format of each metric that `evaluate_control` introduces.
    """

    name: ClassVar[str]
    help: ClassVar[str] = ""
    parse: ClassVar[Callable[[str], Any]] = str
    flag: ClassVar[str]
    aliases: ClassVar[tuple[str, ...]] = ()
    choices: ClassVar[Collection[Any]] = ()
    max_count: ClassVar[int] = 0
    is_picture: ClassVar[bool] = False
    is_prompt: ClassVar[bool] = False
    widget_type: ClassVar[str] = "field"
    aligned_with: ClassVar[str] = ""
    requires: ClassVar[tuple[str, ...]] = ()
    conflicts_with: ClassVar[tuple[str, ...]] = ()
    required_columns: ClassVar[tuple[str, ...]] = ()
    metric_columns: ClassVar[tuple[MetricColumn, ...]] = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        name = vars(cls).get("name") or cls.__name__.lower()
        super().__init_subclass__(**kwargs)  # Flax's resets `name`
        cls.name, cls.flag = name, vars(cls).get("flag", name.replace("_", "-"))

    @classmethod
    def parse_value(cls, value: Any) -> Any:
        """Converts a flag's text or a Python value to the value that the model receives.

        Args:
            value: A string or a Python value, or a list of them if `max_count` is positive.

        Raises:
            UserError: If `parse` rejects the value, or the list is too long.
        """
        if not cls.max_count:
            return cls._parse_item(value)
        if not isinstance(value, list | tuple) or len(value) > cls.max_count:
            raise UserError(
                f"{cls.name} must be a list of at most {cls.max_count}, got {reprlib.repr(value)}."
            )
        return [*map(cls._parse_item, value)]

    @classmethod
    def _parse_item(cls, value: Any) -> Any:
        is_scalar = isinstance(value, numbers.Number) or getattr(value, "shape", None) == ()
        if not (isinstance(value, str) or (is_scalar and cls.parse is not str)):
            return value
        try:
            return cls.parse(str(value))
        except (ValueError, LookupError) as error:
            raise UserError(f"{cls.name} cannot be {reprlib.repr(value)}: {error}") from None

    @classmethod
    def resolve_values(cls, values: dict[str, Any], model: Any) -> dict[str, Any]:
        """Validates a request, or fills in defaults. It runs even if this control is not passed.

        Args:
            values: The parsed values of the passed controls, by name.
            model: The `Model` that received the request.

        Returns:
            The values that the request will hold.
        """
        return values

    @classmethod
    def get_warmup_values(cls, image: Image.Image) -> dict[str, Any]:
        """Returns the arguments of a call to compile when the studio starts, given any `image`."""
        return {}

    @classmethod
    def evaluate_control(cls, probe: ControlProbe) -> dict[str, Metrics]:
        """Measures how closely generated images follow this control.

        Args:
            probe: The held-out examples, and a function that generates an image for each.

        Returns:
            For each table to add to the report of `evaluate`, by title, the metrics of one row.
        """
        return {}


def is_given(value: object) -> bool:
    """Returns False for None, a blank string and an empty list, which mean an omitted control."""
    if isinstance(value, str):
        return bool(value.strip())
    return bool(value) if isinstance(value, list | tuple) else value is not None
