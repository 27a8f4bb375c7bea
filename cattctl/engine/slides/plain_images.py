"""Loading a PNG, JPEG, BMP or TIFF whole, where Pillow alone would misread it."""

from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin

from cattctl.engine.slides.base import Samples
from cattctl.engine.slides.codecs import as_bytes, decode_jpeg, jpeg_header, require_whole_jpeg
from cattctl.engine.slides.samples import bits_in_use, holds_ycbcr
from cattctl.engine.slides.zeros import require_copied

PNG_BIT_DEPTH = 24  # its place in the file
DEPTH_SAMPLE = 1 << 18  # pixels that show how many bits are in use


def loaded(image: Image.Image, path: Path) -> Image.Image:
    """Decode an image that Pillow has opened, with 8 bits for each sample. Damage raises Pillow's errors."""
    if image.format == "PNG":
        with Image.open(path, formats=["PNG"]) as unchecked:
            unchecked.verify()  # decoding alone skips the checksums
    decode = {"PNG": _deep_png, "JPEG": _miscoded_jpeg, "MPO": _miscoded_jpeg, "TIFF": _unusual_tiff}
    samples = decode[image.format](image, path) if image.format in decode else None
    if samples is None:
        is_uncompressed = image.format == "BMP" or image.info.get("compression") == "raw"
        image.load()
        if is_uncompressed:
            require_copied(np.asarray(image)[:: -1 if image.format == "BMP" else 1])
        return image
    mended = Image.fromarray(samples)
    mended.info["icc_profile"] = image.info.get("icc_profile")
    mended.getexif()[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
    return mended


def _narrowed(samples: Samples, stated_bits: int | None = None) -> Samples:
    pixels = samples.reshape(samples.shape[0] * samples.shape[1], -1)
    colours = pixels[:: len(pixels) // DEPTH_SAMPLE + 1, : 3 if pixels.shape[1] > 2 else 1]
    return as_bytes(samples, bits_in_use([colours], stated_bits))


def _deep_png(image: Image.Image, path: Path) -> Samples | None:
    """Decode 16 bits, of which Pillow keeps the upper 8 even if a camera filled only the lower 12."""
    with path.open("rb") as file:
        if file.read(PNG_BIT_DEPTH + 1)[PNG_BIT_DEPTH] != 16:
            return None
    import imagecodecs

    image.load()  # which reports damage more clearly
    return _narrowed(imagecodecs.png_decode(path.read_bytes()))


def _miscoded_jpeg(image: Image.Image, path: Path) -> Samples | None:
    """Decode a JPEG whose markers confuse RGB and YCbCr."""
    data = path.read_bytes()
    require_whole_jpeg(data)
    if image.mode != "RGB":
        return None
    header = jpeg_header(data)
    if header.ycbcr and header.is_subsampled:  # as most are, and only chroma is subsampled
        return None
    with Image.open(path, formats=["JPEG"]) as preview:
        preview.draft("RGB", (image.width // 8, image.height // 8))
        preview.tile = [tile._replace(args=("RGB", "RGB")) for tile in preview.tile]  # the components, unconverted
        ycbcr = holds_ycbcr(np.asarray(preview))
    is_taken_for_ycbcr = header.ycbcr is not False
    if ycbcr is None or ycbcr == is_taken_for_ycbcr:
        return None
    return decode_jpeg(data, b"", image.size, ycbcr)


def _unusual_tiff(image: Image.Image, path: Path) -> Samples | None:
    """Decode over 8 bits, or JPEG whose header confuses RGB and YCbCr."""
    bits = getattr(image, "tag_v2", {}).get(TiffImagePlugin.BITSPERSAMPLE, (1,))[0]
    is_deep = 8 < bits <= 16 and image.mode not in ("I", "F", "CMYK")
    if not is_deep and (image.info.get("compression") != "jpeg" or image.mode != "RGB"):
        return None
    from tifffile import COMPRESSION, PHOTOMETRIC, TiffFile

    from cattctl.engine.slides.tiff_pages import stored_image

    with TiffFile(path) as tiff:
        page = tiff.pages.first
        if not is_deep:
            strips = stored_image([page])
            if not strips.recoloured:
                return None
            return np.concatenate([strips.load(0, row) for row in range(len(strips.present))])
        samples = page.asarray(maxworkers=1)
    if page.axes.startswith("S"):
        samples = np.moveaxis(samples, 0, 2)
    if page.compression == COMPRESSION.NONE:
        require_copied(samples)
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        return ~_narrowed(samples, bits)
    return _narrowed(samples, bits)
