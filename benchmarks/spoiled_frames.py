"""Ways to spoil an endoscopy frame, and to dress it as a recorder would. Each draws its strength from `rng`."""

import io

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

SURROUND = 12  # a pixel that is no brighter than this belongs to the scope's black corners
SCREEN = (1920, 1080)


def blurred(image, rng, least=0.01, most=0.03):
    """Defocus the frame, with a Gaussian whose deviation is a share of its height."""
    return _in_view(image, image.filter(ImageFilter.GaussianBlur(rng.uniform(least, most) * image.height)), rng)


def smeared(image, rng, least=0.06, most=0.15):
    """Move the scope in a straight line during the exposure, by a share of the frame's height."""
    length = rng.uniform(least, most) * image.height
    angle = rng.uniform(0, np.pi)
    reach = int(length)
    padded = np.pad(np.asarray(image, np.float32), ((reach, reach), (reach, reach), (0, 0)), "reflect")
    total = np.zeros((image.height, image.width, 3), np.float32)
    steps = np.linspace(-length / 2, length / 2, reach + 1)
    for step in steps:
        top = reach + round(step * np.sin(angle))
        left = reach + round(step * np.cos(angle))
        total += padded[top : top + image.height, left : left + image.width]
    return _in_view(image, total / len(steps), rng)


def darkened(image, rng, least=0.05, most=0.2):
    """Multiply the frame's levels by a small factor."""
    return _in_view(image, np.asarray(image) * rng.uniform(least, most), rng)


def burnt_out(image, rng, least=0.3, most=0.8):
    """Raise the exposure until a share of the view is clipped in green, which is the second channel to clip."""
    pixels = np.asarray(image, np.float32)
    green = pixels[..., 1][pixels.max(2) > SURROUND]
    gain = 255 / max(1, np.quantile(green, 1 - rng.uniform(least, most)))
    return _in_view(image, pixels * gain, rng)


def dazzled(image, rng, least=0.3, most=0.6):
    """Add a white reflection with a soft edge, which covers a share of the frame."""
    y, x = np.mgrid[0 : 1 : image.height * 1j, 0 : 1 : image.width * 1j]
    radius = np.sqrt(rng.uniform(least, most) / np.pi)
    distance = np.hypot(x - rng.uniform(0.35, 0.65), y - rng.uniform(0.35, 0.65)) / radius
    return _in_view(image, np.asarray(image) + 255 * (5 - 4 * distance).clip(0, 1)[..., None], rng)


def against_the_wall(image, rng):
    """Fill the view with a small piece of the frame's own mucosa, too near to be in focus, and lit unevenly."""
    side = round(rng.uniform(0.04, 0.1) * image.height)
    left = round(rng.uniform(0.2, 0.7) * image.width)
    top = round(rng.uniform(0.2, 0.7) * image.height)
    near = image.crop((left, top, left + side, top + side)).resize(image.size, Image.Resampling.BICUBIC)
    pixels = np.asarray(near.filter(ImageFilter.GaussianBlur(0.02 * image.height)), np.float32)
    y, x = np.mgrid[0 : 1 : image.height * 1j, 0 : 1 : image.width * 1j]
    light = 1 - 0.8 * ((x - rng.uniform(0.3, 0.7)) ** 2 + (y - rng.uniform(0.3, 0.7)) ** 2)
    exposure = rng.uniform(150, 240) / max(1, pixels.mean((0, 1)).max())  # the scope adjusts it
    return _in_view(image, pixels * exposure * light[..., None], rng)


def as_bgr(image, rng):
    """Swap red and blue."""
    return Image.fromarray(np.asarray(image)[..., ::-1])


def with_text(image, rng):
    """Write a recorder's notes over the view itself."""
    image = image.copy()
    size = round(image.height * rng.uniform(0.035, 0.05))
    colour = ("white", "yellow", "lime")[rng.integers(3)]
    draw = ImageDraw.Draw(image)
    font = ImageFont.load_default(size)
    draw.text((size, size), "ID 0048213\nSex: F  Age: 61\n14/03/2024\n10:42:17\nCVP: A2/4", colour, font)
    draw.text((size, image.height - 3 * size), "Comment: distal oesophagus, 34 cm\nEh: A5  Ce: 0", colour, font)
    return image


def with_inset(image, rng, other):
    """Put a small sharp picture over a corner of the view."""
    image = image.copy()
    share = rng.uniform(0.25, 0.33)
    inset = other.resize((round(image.width * share), round(image.height * share)))
    corner = rng.integers(2, size=2) * np.subtract(image.size, inset.size)
    image.paste(inset, tuple(corner.tolist()))
    return image


def on_screen(image, rng, other):
    """Put the view on a black 1080p screen, beside a panel of text and a small sharp picture."""
    black = int(rng.choice([0, 16]))  # video's black is 16, if its range was never expanded
    screen = Image.new("RGB", SCREEN, (black, black, black))
    height = round(SCREEN[1] * rng.uniform(0.8, 1))
    width = min(1350, round(height * image.width / image.height))
    left = int(rng.integers(540, SCREEN[0] - width))
    screen.paste(image.resize((width, height), Image.Resampling.BICUBIC), (left, (SCREEN[1] - height) // 2))
    screen.paste(other.resize((440, 360)), (50, 680))
    notes = "ID 0048213\nName: DOE, JANE\nSex: F  Age: 61\n\n14/03/2024\n10:42:17\n\nCVP: A2/4\nEh: A5  Ce: 0"
    ImageDraw.Draw(screen).text((50, 50), notes, "white", ImageFont.load_default(44))
    return screen


def _in_view(original, spoiled, rng):
    """Add a sensor's noise, put back the sharp black corners, and compress the frame, as happens after the lens."""
    pixels = np.asarray(spoiled, np.float32)
    pixels = pixels + rng.uniform(0, 1.5) * rng.standard_normal((*pixels.shape[:2], 1), np.float32)
    y, x = np.mgrid[-1 : 1 : original.height * 1j, -1 : 1 : original.width * 1j]
    is_surround = (np.asarray(original).max(2) <= SURROUND) & (np.hypot(x, y) > 1)
    pixels[is_surround] = 0
    saved = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).round().astype(np.uint8)).save(saved, "JPEG", quality=90)
    return Image.open(saved).convert("RGB")
