"""A caption's scene graph: G(O, R, A) in VICTR section 3.1."""

from dataclasses import dataclass

from ufc_jax.victr.classes import get_super_class


@dataclass(frozen=True)
class Scene:
    """A scene graph, whose attributes and relations refer to its objects by index.

    It round-trips through JSON: `Scene(**json.loads(json.dumps(dataclasses.asdict(scene))))`.

    Attributes:
        objects: A lowercase singular name for each instance.
        attributes: (object index, attribute) pairs, such as `(0, "brown")`.
        relations: (subject index, relation, object index) triples, such as `(0, "sit on", 1)`.
    """

    objects: tuple[str, ...] = ()
    attributes: tuple[tuple[int, str], ...] = ()
    relations: tuple[tuple[int, str, int], ...] = ()

    def __post_init__(self) -> None:
        # JSON arrays load as lists, which are unhashable and never equal tuples.
        object.__setattr__(self, "objects", tuple(self.objects))
        object.__setattr__(self, "attributes", tuple(map(tuple, self.attributes)))
        object.__setattr__(self, "relations", tuple(map(tuple, self.relations)))

    @property
    def super_classes(self) -> tuple[str | None, ...]:
        """COCO's super-category of each object, or None where it has none."""
        return tuple(map(get_super_class, self.objects))
