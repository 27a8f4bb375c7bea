"""The path of a slide, in five steps, and the other paths that share those steps.

Each path is an ordinary function that blocks until its input is done. calls.py chooses among them.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from cattctl.engine import inputs
from cattctl.engine.backends import on_host
from cattctl.engine.bundle.manifest import Graph, Manifest
from cattctl.engine.encoder import Encode
from cattctl.engine.features import hdf5
from cattctl.engine.features.bag import Bag, join
from cattctl.engine.features.origin import identified
from cattctl.engine.head import Head, Score, is_finite
from cattctl.engine.image_head import ImageHead
from cattctl.engine.images import ImageBatch
from cattctl.engine.inputs import Input, RemoteSource, version_number
from cattctl.engine.loaded import Loaded
from cattctl.engine.outputs.feature_folder import FeatureFile
from cattctl.engine.outputs.label_answers import uncertain_unless_judged
from cattctl.engine.outputs.result_folder import ResultFolder, write
from cattctl.engine.pipeline import Turn
from cattctl.engine.result_fields import make_failure, make_result
from cattctl.engine.review import Findings, review
from cattctl.engine.rounds import settle
from cattctl.engine.shared_bags import SharedBags
from cattctl.engine.tiling.tiles import Tiles
from cattctl.engine.work import Work
from cattctl.errors import CattctlError
from cattctl.results import Result

OVERFLOW = "The model gave NaN or infinity, so there is no score."


class _Scored(NamedTuple):
    """A result, and what its files are drawn from. A failure has neither."""

    result: Result
    bag: Bag | None = None
    score: Score | None = None


def score_slide(works: Sequence[Work], turn: Turn, *, arrays: bool) -> list[Result]:
    """Score a slide with one model, or with several that share an encoder, and write its files if there is a folder."""
    first = works[0]
    # 1. Open the slide, find its tissue and lay the grid.
    with (
        inputs.fetch_slide(first.given, first.loaded.manifest, turn) as path,
        open_tiles_of(first.loaded, first.given, path, turn) as tiles,
    ):
        # 2. Encode the tiles, giving a row of features for each. It is done when the first model asks for them.
        encode: Encode = partial(first.loaded.encoder.encode, tiles, turn=turn)
        if len(works) > 1:
            encode = SharedBags(encode)
        inspect = cache(partial(first.loaded.encoder.inspect, tiles, turn))

        scored = {}
        for work in works:
            loaded = work.loaded
            assert isinstance(loaded.head, Head)
            try:
                # 3. Score the bag. Steps 2 and 3 repeat until the prediction is settled.
                bag, score = settle(loaded.head, loaded.manifest, tiles, encode, inspect, early_stop=loaded.early_stop)
                require_no_overflow(score)

                # 4. List the reasons for a person to look.
                reasons = review(Findings(bag, score, loaded.manifest))
                result = make_result(loaded, work.given, turn, reasons, bag, score, arrays=arrays)
                scored[work] = _Scored(result, bag, score)
            except Exception as error:  # A model fails alone.
                scored[work] = _Scored(make_failure(loaded, work.given, turn, error))

        # 5. Write the files.
        return _write_side_by_side(turn, scored, tiles, first.loaded.threads)


def score_features(work: Work, turn: Turn, *, arrays: bool) -> Result:
    """Score a feature file, which enters the path of a slide at step 3."""
    loaded = work.loaded
    assert isinstance(loaded.head, Head)
    with turn.clock.timing("open"):
        bag = inputs.read_features(work.given, loaded.manifest, loaded.decoders, turn.check_cancelled)
    turn.tiles = len(bag.features)
    with turn.holding_device() as device:
        bag = replace(bag, device=device)
    score = loaded.head.score(bag)
    require_no_overflow(score)
    reasons = review(Findings(bag, score, loaded.manifest))
    result = make_result(loaded, work.given, turn, reasons, bag, score, arrays=arrays)
    return write_in_turn(turn, result, bag, score, None, work.folder)


def score_images(works: Sequence[Work], turn: Turn) -> list[Result]:
    """Take the five steps for a batch of images, and return a result for each. A bad image fails alone."""
    loaded = works[0].loaded
    assert loaded.manifest.image
    given = [work.given for work in works]
    folders = [work.folder for work in works]

    # 1. Gather the images, which the encoder's threads will read.
    readers = [partial(inputs.read_image, each, loaded.decoders, turn.check_cancelled) for each in given]
    batch = ImageBatch(readers, loaded.manifest.image, keep_pictures=folders[0].path is not None)

    # 2 and 3. Encode and score them.
    bag, scores = score_batch(loaded, batch, range(len(batch)), turn)

    # 4. List each image's reasons for a person to look.
    results = []
    for number, score in enumerate(scores):
        if number in batch.errors or score.overflowed:
            error = batch.errors.get(number, CattctlError(OVERFLOW))
            results.append(make_failure(loaded, given[number], turn, error))
        else:
            reasons = review(Findings(bag, score, loaded.manifest, batch.pixels[number]))
            result = make_result(loaded, given[number], turn, reasons, None, score)
            results.append(uncertain_unless_judged(result))

    # 5. Write the files.
    for number, result in enumerate(results):
        to_draw = scores[number] if result.succeeded else None
        results[number] = write_in_turn(turn, result, None, to_draw, batch.pictures.get(number), folders[number])
    return results


def score_batch(
    loaded: Loaded, batch: ImageBatch, numbers: Sequence[int], turn: Turn, *, settle_close_calls: bool = True
) -> tuple[Bag, list[Score]]:
    """Take steps 2 and 3 for those images of a batch. The numbers must be in rising order, as the scores will be."""
    head = loaded.head
    assert isinstance(head, ImageHead)

    # 2. Encode them. The graph holds the whole model.
    bag = loaded.encoder.encode(batch, numbers, turn=turn)

    # 3. Split each row into a score. Where rounding may have mattered, repeat steps 2 and 3 in fp32.
    scores = head.score(bag)
    places = head.images_to_encode_again(scores)
    if close := [numbers[place] for place in places if settle_close_calls or scores[place].overflowed]:
        bag = join([bag, loaded.encoder.encode(batch, close, "fp32", turn)])
        scores = head.score(bag)
    return bag, scores


def extract_slide(loaded: Loaded, given: Input, file: FeatureFile, precision: str, turn: Turn) -> Result:
    """Take steps 1, 2 and 4, and write the features, unless the file holds them from an earlier run."""
    graph = loaded.selection.encoder_graph(precision)
    runtime = loaded.selection.runtime(precision)
    if bag := _kept_without_download(given, file, loaded.manifest, graph, runtime):
        return make_result(loaded, given, turn, review(Findings(bag, manifest=loaded.manifest)), bag, None)

    with inputs.fetch_slide(given, loaded.manifest, turn) as path:
        with turn.clock.timing("open"):
            origin = inputs.origin_of(path, given.request, loaded.manifest, graph, runtime)
            hdf5.require_own_file(file.path)
            origin = identified(origin, path, hdf5.stored_origin(file.path))
            if isinstance(given.source, RemoteSource):
                origin = replace(origin, source=given.identity.source_id or "", touched=version_number(given.source))
            bag = hdf5.read_current(file.path, origin)
        if bag is None:
            with open_tiles_of(loaded, given, path, turn) as tiles:
                bag = loaded.encoder.encode(tiles, precision=precision, turn=turn)

    # A file from an earlier run is written again only if its slide has moved.
    if bag.origin is None or bag.origin.source != given.identity.source_id:
        with turn.writing():
            bag = replace(bag, features=on_host(bag.features), origin=origin)
            if not is_finite(bag.features):
                raise CattctlError(OVERFLOW)
            file.write(bag)
        given.name = file.name  # another process may have taken the name meanwhile
    reasons = review(Findings(bag, manifest=loaded.manifest))
    return make_result(loaded, given, turn, reasons, bag, None)


def _kept_without_download(
    given: Input, file: FeatureFile, manifest: Manifest, graph: Graph, runtime: str
) -> Bag | None:
    """Return the stored features of a slide in a store, if neither its version there nor the settings have changed."""
    source = given.source
    if not isinstance(source, RemoteSource):
        return None
    earlier = hdf5.stored_origin(file.path)
    if earlier is None or earlier.touched != version_number(source):
        return None
    origin = inputs.origin_from(earlier.stamp, given.request, manifest, graph, runtime)
    source.content_id = earlier.content_id
    return hdf5.read_current(
        file.path, replace(origin, content_id=earlier.content_id, whole_digest=earlier.whole_digest)
    )


def write_in_turn(
    turn: Turn,
    result: Result,
    bag: Bag | None,
    score: Score | None,
    pixels: Tiles | Image.Image | None,
    folder: ResultFolder,
) -> Result:
    """Write the result's files, if there is an output folder, after those of all earlier inputs."""
    if folder.path is None:
        return result
    with turn.writing():
        return write(result, bag, score, pixels, folder)


def _write_side_by_side(turn: Turn, scored: dict[Work, _Scored], tiles: Tiles, threads: int) -> list[Result]:
    """Write each model's files, as `write_in_turn` does. Threads share the work, which is mostly compression."""
    if any(work.folder.path is None for work in scored):
        return [each.result for each in scored.values()]
    with turn.writing(), ThreadPoolExecutor(threads, "cattctl-write") as writers:
        writing = [writers.submit(write, *each, tiles, work.folder) for work, each in scored.items()]
        return [each.result() for each in writing]


def open_tiles_of(loaded: Loaded, given: Input, path: Path, turn: Turn) -> Tiles:
    """Take step 1, and time it."""
    with turn.clock.timing("open"):
        return inputs.open_slide_tiles(
            path,
            given.request,
            loaded.manifest,
            read_at_once=loaded.encoder.read_at_once,
            decoders=loaded.decoders,
            check_cancelled=turn.check_cancelled,
        )


def require_no_overflow(score: Score) -> None:
    """Refuse a score whose figures mean nothing."""
    if score.overflowed:
        raise CattctlError(OVERFLOW)
