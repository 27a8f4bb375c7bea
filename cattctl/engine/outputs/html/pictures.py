"""Putting a picture inside a page."""

import base64
import io

from PIL import Image


def data_url(image: Image.Image) -> str:
    """Return the picture as a URL that holds it whole: a PNG if it has transparency, and otherwise a JPEG."""
    kind = "png" if image.mode == "RGBA" else "jpeg"
    content = io.BytesIO()
    # Saving keeps its settings on the image, and another model's report may be saving this one.
    image.copy().save(content, kind, quality=90, compress_level=3)
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"
