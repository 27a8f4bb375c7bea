"""What an engine has loaded."""

from collections.abc import Hashable
from dataclasses import dataclass

from cattctl.engine.backends.devices import Handles
from cattctl.engine.backends.selection import Selection
from cattctl.engine.bundle.manifest import Manifest
from cattctl.engine.encoder import Encoder
from cattctl.engine.head import Head
from cattctl.engine.image_head import ImageHead
from cattctl.engine.outputs.dicom import DicomOutputs
from cattctl.engine.slides.isolation import Decoders
from cattctl.engine.stores.stores import Stores
from cattctl.results import Model


@dataclass(frozen=True, eq=False, kw_only=True)
class Loaded:
    """One bundle, ready to run. Every input uses it."""

    manifest: Manifest
    model: Model
    selection: Selection
    encoder: Encoder
    head: Head | ImageHead | None  # None if the bundle only makes features
    decoders: Decoders | None
    stores: Stores
    dicom: DicomOutputs
    handles: Handles | None
    threads: int
    is_auto: bool  # whether the caller left the precision open
    early_stop: bool
    fps: float | None  # None if the caller left it open

    @property
    def pass_key(self) -> Hashable:
        """All that decides a slide's bags. Models whose keys are equal can share its reading and encoding."""
        if self.manifest.kind != "slide":
            return self
        precisions = (self.selection.precision, "fp32")  # a close call needs the second
        encoders = tuple(graphs.encoder_key(precision) for graphs in self.selection.graphs for precision in precisions)
        is_isolated = self.decoders is not None
        return self.manifest.fingerprint, self.manifest.tissue, encoders, self.handles, self.early_stop, is_isolated
