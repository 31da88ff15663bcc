"""Generated pictures, for rows that have none."""

import io
import random

from PIL import Image, ImageDraw, ImageFont


def generated_picture(seed: int, size: tuple[int, int] = (448, 336)) -> bytes:
    """A PNG of shapes and a number. No part is like another, so a misplaced patch shows."""
    rng, (width, height) = random.Random(seed), size
    picture = Image.frombytes("RGB", (4, 3), rng.randbytes(36)).resize(size)
    pen = ImageDraw.Draw(picture)
    for draw in (pen.ellipse, pen.rectangle) * 4:
        left, top = rng.randrange(width), rng.randrange(height)
        draw((left, top, left + width // 5, top + height // 5), tuple(rng.randbytes(3)))
    text, font = f"Total: {rng.randrange(10_000)}", ImageFont.load_default(height // 8)
    pen.text((width // 10, height // 2), text, "black", font, stroke_width=2, stroke_fill="white")
    picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()
