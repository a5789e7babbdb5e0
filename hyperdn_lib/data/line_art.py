"""Synthetic screenshots and line art, from which a predictor learns that black-on-white detail is not impulse noise."""

import string

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from hyperdn_lib.image.conversion import Array
from hyperdn_lib.utils.rng import make_rng

IMAGE_SIZE = 192
CHARACTERS = list(string.ascii_letters + string.digits + "..,:         ")


def draw_line_art(index: int) -> Array:
    """Draw rectangles, ellipses, lines and text as 8-bit RGB. Half the images are monochrome; half are aliased."""
    rng = make_rng("drawing", index)
    is_monochrome, is_aliased, is_dark = rng.random(3) < (0.5, 0.5, 0.25)

    def choose_colour(grey_level: int) -> tuple[int, ...]:
        return (grey_level,) * 3 if is_monochrome or rng.random() < 0.4 else tuple(rng.integers(0, 256, 3).tolist())

    background, foreground = (0, 255) if is_dark else (255, 0)
    image = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), choose_colour(background))
    canvas = ImageDraw.Draw(image)
    canvas.fontmode = "1" if is_aliased else "L"
    for _ in range(int(2 ** rng.uniform(2, 6.5))):
        points, shape_index = rng.integers(-20, IMAGE_SIZE + 20, (2, 2)), rng.integers(5)
        box, width = np.sort(points, axis=0).ravel().tolist(), int(rng.choice([1, 1, 2, 3]))
        if shape_index == 0:
            canvas.rectangle(box, choose_colour(background), choose_colour(foreground), width)
        elif shape_index == 1:
            canvas.ellipse(box, outline=choose_colour(foreground), width=width)
        elif shape_index == 2:  # one line, or hatching
            for shift in range(0, int(rng.choice([1, 1, 40])), int(rng.integers(3, 9))):
                canvas.line((points + (shift, 0)).ravel().tolist(), choose_colour(foreground), width)
        else:
            text = "\n".join(map("".join, rng.choice(CHARACTERS, (rng.integers(1, 9), 40))))
            font = ImageFont.load_default(int(rng.integers(8, 22)))
            canvas.multiline_text((box[0] - 60, box[1]), text, choose_colour(foreground), font)
    return np.asarray(image)
