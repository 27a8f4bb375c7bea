"""From a scanner's colours to sRGB, by the slide's ICC profile."""

import io

import numpy as np
from PIL import Image, ImageCms

from cattctl.engine.slides.base import Fill, Pixels, Points, unreadable


def in_srgb(fill: Fill, profile: bytes) -> Fill:
    try:  # threads share the transform, which its cache of one pixel would not allow
        transform = ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), "RGB", "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except ImageCms.PyCMSError as error:
        raise unreadable(f"its colour profile, which this model needs, is damaged ({error})") from error

    def corrected(origins: Points, batch: Pixels) -> None:
        fill(origins, batch)
        for tile in batch:
            tile[:] = np.asarray(transform.apply(Image.fromarray(tile)))

    return corrected
