"""The names of the files in a result's folder, and the writers of the common kinds."""

from collections.abc import Callable
from pathlib import Path

from PIL import Image

RESULT = "result.json"
RECEIPT = ".complete"  # the work's key, and a hash of each other file
REPORT = "report.html"
HEATMAP = "heatmap.png"
TILES = "tiles.geojson"
EPISODES = "episodes.csv"
TIMELINE = "timeline.csv"
SLIDES = "by-slide"  # in a case's folder. It holds <slide>.heatmap.png and the like
# A pattern for each file that cattctl may have written there.
OWN_FILES = (
    RECEIPT,
    RESULT,
    REPORT,
    HEATMAP,
    TILES,
    EPISODES,
    TIMELINE,
    *(f"{SLIDES}/*.{name}" for name in (REPORT, HEATMAP, TILES)),
    "maps/*.png",
    "dicom/report.dcm",
    "dicom/heatmap.dcm",
    "dicom/viewer_map.dcm",
    "dicom/not_written.txt",
)
SOURCE = ".source"  # in a folder that holds several models' results: which input they are of

# What reading a JSON file of ours raises if it is missing, damaged or someone else's.
UNREADABLE = (OSError, ValueError, LookupError, TypeError, AttributeError)

Writer = Callable[[Path], object]  # It writes one file to the path that it is given.
File = tuple[str, Writer]  # a name in the folder, and its writer


def png(picture: Image.Image) -> Writer:
    """Return a writer of the picture as a PNG."""
    return lambda path: picture.save(path, "PNG", compress_level=1)


def text(content: str) -> Writer:
    """Return a writer of the text in UTF-8. It may quote a file's name, which need not be valid Unicode."""
    return lambda path: path.write_text(content, "utf-8", errors="replace")


def is_output(path: Path) -> bool:
    """Tell whether the file is part of a result, so that an output folder among the inputs is not taken for more."""
    for pattern in OWN_FILES:
        if path.match(pattern):
            folder = path.parents[pattern.count("/")]
            return (folder / RESULT).is_file()
    return False
