"""Slides and bundles made to order."""

import csv
import json
import re
import zipfile
from dataclasses import replace
from functools import partial
from importlib.resources import files

import imagecodecs
import numpy as np
import tifffile
from click.testing import CliRunner

from cattctl.cli import main
from cattctl.engine.backends import open_backend
from cattctl.engine.bundle.archive import Bundle, write_bundle
from cattctl.engine.bundle.manifest import Tiling
from cattctl.engine.bundle.stop_rule import Bound, StopCheck, StopRule
from cattctl.synthetic import GLASS, draw_tissue

TILE = 64


def cattctl(*arguments, status=0, env=None):
    result = CliRunner().invoke(main, list(map(str, arguments)), env=env, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def json_lines(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def assert_fits_the_schema(result):
    import jsonschema

    jsonschema.validate(result, json.loads((files("cattctl") / "result.schema.json").read_text()))


def codes(result):
    return [reason.code for reason in result.reasons]


def feature_cohort(folder, labels, patients=None, signal=4.0):
    """Bags of 64 features, in which a few tiles show the class. A patient's bags are nearly the same."""
    patients, classes, bags = patients or range(len(labels)), sorted(set(labels)), {}
    for number, (label, patient) in enumerate(zip(labels, patients, strict=True)):
        rng = np.random.default_rng(patient)
        bag = rng.normal(size=(rng.integers(1, 20), 64))
        bag[:4, 16 * classes.index(label) :][:, :16] += signal
        bags[f"s{number}"] = (bag + 0.01 * np.random.default_rng(number).normal(size=bag.shape)).astype(np.float16)
    np.savez(folder / "bags.npz", **bags)
    with (folder / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("slide_id", "label", "patient_id"), *zip(bags, labels, patients, strict=True)])
    return "train", folder / "labels.csv", "--features", folder / "bags.npz", "-o", folder / "run"


def alike_by_patient(folder, labels, patients):
    """Bags that show only their patient. Each has tiles of its own, so nothing but the table tells whose it is."""
    command, rng = feature_cohort(folder, labels, patients), np.random.default_rng(0)
    bags = rng.normal(size=(max(patients) + 1, 1, 64))[patients] + rng.normal(size=(len(patients), 10, 64))
    np.savez(folder / "bags.npz", **{f"s{number}": bag for number, bag in enumerate(bags)})
    return command


def figures(run):
    return json.loads((run / "metrics.json").read_text())


def predictions(run):
    with (run / "predictions.csv").open() as file:
        return list(csv.DictReader(file))


def load(graph):
    return graph.load(open_backend("cpu"))


def random_bag(tiles, width):
    return np.random.default_rng(0).standard_normal((tiles, width)).astype(np.float32)


def tissue(width, height, seed=0):
    return draw_tissue(np.random.default_rng(seed), max(width, height), crowded=True)[:height, :width]


def glass(width, height):
    return np.full((height, width, 3), GLASS, np.uint8)


def undated(content):
    """Return a file's bytes without the time that a report states, which is all that two runs' reports differ in."""
    return re.sub(rb"<time .*?</time>", b"", content, count=1) if content.startswith(b"<!doctype html>") else content


def write_slide(path, pixels, mpp=0.5, codec="ycbcr", side=128, downsamples=(1,), **tags):
    """`rgb` is Aperio's kind: shared tables, and nothing in a tile to say that it is RGB."""
    description = "Aperio Image Library\nsecret patient text" + (f"|MPP = {mpp}" if mpp else "")
    with tifffile.TiffWriter(path) as tiff:
        for down in downsamples:
            level = pixels[: len(pixels) // down * down : down, : pixels.shape[1] // down * down : down]
            settings = {"tile": (side, side), "description": description, "metadata": None, **tags}
            settings["subfiletype"] = int(down > 1 and not settings["description"])
            if codec == "rgb":
                _write_aperio_rgb(tiff, level, side, settings)
            else:
                tiff.write(level, compression={"ycbcr": "jpeg"}.get(codec, codec), **settings)
    return path


def _write_aperio_rgb(tiff, level, side, settings):
    padded = np.pad(level, ((0, side), (0, side), (0, 0)))
    corners = [(y, x) for y in range(0, level.shape[0], side) for x in range(0, level.shape[1], side)]
    parts = [_strip_jpeg(padded[y : y + side, x : x + side]) for y, x in corners]
    tiff.write(
        (tile for _, tile in parts),
        shape=level.shape,
        dtype=np.uint8,
        compression="jpeg",
        photometric="rgb",
        compressionargs={"outcolorspace": "rgb"},
        jpegtables=parts[0][0],
        **settings,
    )


def _strip_jpeg(pixels):
    """Tables, and a tile without them, without its Adobe marker, and with components numbered in place of R, G, B."""
    rest = imagecodecs.jpeg8_encode(pixels, 80, colorspace="RGB", outcolorspace="RGB", optimize=False)[2:]
    segments = {}
    while 0xDA not in segments:
        end = 2 + int.from_bytes(rest[2:4])
        segments[rest[1]], rest = segments.get(rest[1], b"") + rest[:end], rest[end:]
    frame, scan = (segments[marker].translate(bytes.maketrans(b"RGB", b"\0\1\2")) for marker in (0xC0, 0xDA))
    return b"\xff\xd8" + segments[0xDB] + segments[0xC4] + b"\xff\xd9", b"\xff\xd8" + frame + scan + rest


def edit_tag(path, tag, change, page=0):
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        found = tiff.pages[page].tags[tag]
        found.overwrite(change(list(found.value)), dtype="I")


def reseal(source, target, manifest=lambda manifest: manifest, **members):
    """A copy of a bundle with another manifest or other members, and hashes that match."""
    with Bundle(source) as bundle:
        contents = {name: bundle.read(name) for name in bundle.manifest.members}
        write_bundle(target, manifest(bundle.manifest), contents | members)
    return target


def with_narrowest_bands(manifest):
    """For tests of what runs a slide. Bands that were fitted to 24 slides end by chance, even right at its score."""
    edges = (2 / 3,) * len(manifest.decision.classes)
    return replace(manifest, calibration=replace(manifest.calibration, reliable_above=edges))


def retiled(source, target, *tiling):
    """A copy of a bundle that takes other tiles, and so has no grounds to doubt its scores."""

    def change(manifest):
        return replace(
            manifest, fingerprint=replace(manifest.fingerprint, tiling=Tiling(*tiling)), calibration=None, references=()
        )

    return reseal(source, target, change)


def renamed(source, folder, *names):
    """Return copies of a bundle with these names, which are other models with the same encoder."""
    return [reseal(source, folder / f"{name}.catt", partial(replace, name=name)) for name in names]


def with_stop_rule(source, target, *, one_in=4, predicted="tumour", move=0.0, sizes=(400, 900), **changes):
    """A copy of the bundle that can stop in one round, for one class."""
    check = StopCheck(60, 240, 1, 0.25, {"normal": 0.4, "tumour": 0.1})
    rule = StopRule((Bound(one_in, predicted, 0.0, move, 0.0),), *sizes, check)
    changes = {"stop_rule": rule, "no_stop_rule": None, "calibration": None, "references": ()} | changes
    return reseal(source, target, lambda manifest: replace(manifest, **changes))


def tamper(source, target, member, change):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name == member else old.read(name))
    return target
