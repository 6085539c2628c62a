"""Distinct JPEGs of about 100 KB, cut from the photographs that scikit-image ships."""

import io
from collections.abc import Iterator
from importlib.metadata import distribution

import numpy as np
from PIL import Image

PHOTOGRAPHS = (
    "astronaut.png",
    "chelsea.png",
    "coffee.png",
    "hubble_deep_field.jpg",
    "ihc.png",
    "motorcycle_left.png",
    "rocket.jpg",
)
_WIDTH, _HEIGHT = 500, 375  # The commonest size in ImageNet.


def jpegs(count: int, seed: int = 0) -> Iterator[tuple[bytes, int]]:
    """Yield a JPEG and its class, which is its photograph's number. No two of up to 400,000 are the same crop."""
    folder = distribution("scikit-image").locate_file("skimage/data")
    canvases = []
    for name in PHOTOGRAPHS:
        with Image.open(folder / name) as photograph:
            canvases.append(photograph.convert("RGB").resize((_WIDTH + 240, _HEIGHT + 240), Image.Resampling.LANCZOS))
    places = len(canvases), 240, 240
    for place in np.random.default_rng(seed).choice(np.prod(places), count, replace=False):
        label, left, top = map(int, np.unravel_index(place, places))
        encoded = io.BytesIO()
        canvases[label].crop((left, top, left + _WIDTH, top + _HEIGHT)).save(encoded, "JPEG", quality=96, subsampling=0)
        yield encoded.getvalue(), label
