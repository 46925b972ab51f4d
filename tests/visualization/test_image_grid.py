import numpy as np
import pytest
from PIL import Image

from ufc_jax import UserError
from ufc_jax.visualization.image_grid import make_image_grid

RED, BLUE = (255, 0, 0), (0, 0, 255)


def get_bounding_box(image, color):
    return Image.fromarray((np.asarray(image) == color).all(-1)).getbbox()


def test_grid_wraps_rows_and_preserves_aspect_ratios():
    red, blue = Image.new("RGBA", (120, 120), RED), np.full((30, 60, 3), BLUE, np.uint8)
    grid = make_image_grid([red, red, blue], ["红色", "a long label " * 9, 3], column_count=2)
    red_box, blue_box = get_bounding_box(grid, RED), get_bounding_box(grid, BLUE)
    assert red_box[2] - red_box[0] > 240 and red_box[3] - red_box[1] == 120
    assert blue_box[0] == red_box[0] and blue_box[1] > red_box[3]
    assert (blue_box[2] - blue_box[0], blue_box[3] - blue_box[1]) == (120, 60)
    assert grid != make_image_grid([red, red, blue], column_count=2)


@pytest.mark.parametrize(
    ("image_count", "labels", "column_count", "message"),
    [
        (2, ["a"], 8, "2 labels"),
        (2, "ab", 8, "2 labels"),
        (0, [], 8, "0 images"),
        (1, ["a"], 0, "column_count=0"),
    ],
)
def test_invalid_arguments_are_rejected(image_count, labels, column_count, message):
    with pytest.raises(UserError, match=message):
        make_image_grid(np.zeros((image_count, 4, 4, 3), np.uint8), labels, column_count)
