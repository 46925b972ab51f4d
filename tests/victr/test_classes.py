import pytest

from ufc_jax.victr.classes import COCO_CLASSES, SUPER_CLASSES, get_coco_class, get_super_class


def test_coco_has_80_classes_in_12_super_classes_and_each_maps_to_itself():
    assert (len(COCO_CLASSES), len(SUPER_CLASSES)) == (80, 12)
    assert [get_coco_class(name) for name in COCO_CLASSES] == list(COCO_CLASSES)


@pytest.mark.parametrize(
    ("name", "expected_class", "expected_super_class"),
    [
        ("man", "person", "person"),
        ("tennis player", "person", "person"),
        ("Women", "person", "person"),
        ("pickup truck", "truck", "vehicle"),
        ("hot dog", "hot dog", "food"),
        ("teddy bear", "teddy bear", "indoor"),
        ("polar bear", "bear", "animal"),
        ("ski", "skis", "sports"),
        ("knives", "knife", "kitchen"),
        ("bus stop", None, None),
        ("", None, None),
    ],
)
def test_nouns_map_to_their_class(name, expected_class, expected_super_class):
    assert (get_coco_class(name), get_super_class(name)) == (expected_class, expected_super_class)
