"""Train a pathology model, export it as one file, and score slides with it.

The names in `__all__` are the public API, and all else is private.
"""

import importlib
import logging
import os
from typing import TYPE_CHECKING, Any

# ONNX Runtime reads this when it is first imported, by us or by anyone else.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

from cattctl.aliases import Progress
from cattctl.errors import EXTRAS, Cancelled, CattctlError, StoreError, UsageError, is_installed, require_extra
from cattctl.results import (
    CaseRequest,
    CaseSlide,
    Curve,
    Episode,
    Interval,
    Model,
    Quality,
    Reason,
    Request,
    Result,
    Runtime,
    Seconds,
    Status,
    TileArrays,
    TopTile,
    Video,
)
from cattctl.version import VERSION as __version__

if TYPE_CHECKING:
    from cattctl.cohort.case_table import read_cases
    from cattctl.engine.bundle.model_card import ModelCard
    from cattctl.engine.device_queue import DeviceQueue, Ticket
    from cattctl.engine.engine import Engine, abandon
    from cattctl.engine.inputs import named
    from cattctl.engine.live import Moment, Stream
    from cattctl.engine.outputs.html.served import report_thumbnail, served_report
    from cattctl.engine.outputs.index import Index, write_index
    from cattctl.engine.outputs.summary import Summary, summarise
    from cattctl.engine.panel import Panel
    from cattctl.engine.pipeline import Stage
    from cattctl.engine.search import slides_in
    from cattctl.engine.slides import files_of
    from cattctl.engine.slides.deep_zoom import DeepZoom
    from cattctl.engine.slides.dicom.accession import accession_of, patient_id_of
    from cattctl.engine.stores.address import is_url
    from cattctl.engine.stores.contents import StoredSlide
    from cattctl.engine.stores.stores import RemoteSlide, Stores, dicomweb_client, dicomweb_session
    from cattctl.engine.tiling.regions import check_region
    from cattctl.evaluation.evaluate import evaluate
    from cattctl.evaluation.figures import Evaluation
    from cattctl.exporting.export import export
    from cattctl.runs import Run
    from cattctl.training.compare import Comparison, compare
    from cattctl.training.importing import import_checkpoint
    from cattctl.training.train import train

__all__ = [
    "Cancelled",
    "CaseRequest",
    "CaseSlide",
    "CattctlError",
    "Comparison",
    "Curve",
    "DeepZoom",
    "DeviceQueue",
    "Engine",
    "Episode",
    "Evaluation",
    "Index",
    "Interval",
    "Model",
    "ModelCard",
    "Moment",
    "Panel",
    "Progress",
    "Quality",
    "Reason",
    "RemoteSlide",
    "Request",
    "Result",
    "Run",
    "Runtime",
    "Seconds",
    "Stage",
    "Status",
    "StoreError",
    "StoredSlide",
    "Stores",
    "Stream",
    "Summary",
    "Ticket",
    "TileArrays",
    "TopTile",
    "UsageError",
    "Video",
    "__version__",
    "abandon",
    "accession_of",
    "check_region",
    "compare",
    "dicomweb_client",
    "dicomweb_session",
    "evaluate",
    "export",
    "files_of",
    "import_checkpoint",
    "is_url",
    "named",
    "patient_id_of",
    "read_cases",
    "report_thumbnail",
    "served_report",
    "slides_in",
    "summarise",
    "train",
    "write_index",
]

# Each of these is imported from its module on first use. Training needs libraries that scoring does not, and a
# decoder's process starts sooner without the engine.
_ON_FIRST_USE = {
    "Comparison": "cattctl.training.compare",
    "DeepZoom": "cattctl.engine.slides.deep_zoom",
    "DeviceQueue": "cattctl.engine.device_queue",
    "Engine": "cattctl.engine.engine",
    "Evaluation": "cattctl.evaluation.figures",
    "Index": "cattctl.engine.outputs.index",
    "ModelCard": "cattctl.engine.bundle.model_card",
    "Moment": "cattctl.engine.live",
    "Panel": "cattctl.engine.panel",
    "RemoteSlide": "cattctl.engine.stores.stores",
    "Run": "cattctl.runs",
    "Stage": "cattctl.engine.pipeline",
    "StoredSlide": "cattctl.engine.stores.contents",
    "Stores": "cattctl.engine.stores.stores",
    "Stream": "cattctl.engine.live",
    "Ticket": "cattctl.engine.device_queue",
    "Summary": "cattctl.engine.outputs.summary",
    "abandon": "cattctl.engine.engine",
    "accession_of": "cattctl.engine.slides.dicom.accession",
    "check_region": "cattctl.engine.tiling.regions",
    "compare": "cattctl.training.compare",
    "dicomweb_client": "cattctl.engine.stores.stores",
    "dicomweb_session": "cattctl.engine.stores.stores",
    "evaluate": "cattctl.evaluation.evaluate",
    "export": "cattctl.exporting.export",
    "files_of": "cattctl.engine.slides",
    "import_checkpoint": "cattctl.training.importing",
    "is_url": "cattctl.engine.stores.address",
    "named": "cattctl.engine.inputs",
    "patient_id_of": "cattctl.engine.slides.dicom.accession",
    "read_cases": "cattctl.cohort.case_table",
    "report_thumbnail": "cattctl.engine.outputs.html.served",
    "served_report": "cattctl.engine.outputs.html.served",
    "slides_in": "cattctl.engine.search",
    "summarise": "cattctl.engine.outputs.summary",
    "train": "cattctl.training.train",
    "write_index": "cattctl.engine.outputs.index",
}
_NEEDING_PYTORCH = {"Comparison", "Run", "compare", "export", "import_checkpoint", "train"}

logging.getLogger(__name__).addHandler(logging.NullHandler())


def __getattr__(name: str) -> Any:
    """Import a public name on its first use."""
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in _NEEDING_PYTORCH and not all(map(is_installed, EXTRAS["train"])):
        # It fails only when it is called, so that `from cattctl import *` and `help(cattctl)` work on any install.
        return lambda *_, **__: require_extra("train", f"cattctl.{name}")
    return getattr(importlib.import_module(_ON_FIRST_USE[name]), name)


def __dir__() -> list[str]:
    """List the names, also those that are not imported yet."""
    return sorted({*globals(), *__all__})
