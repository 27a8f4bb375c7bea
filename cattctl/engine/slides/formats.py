"""The names that slide files go by, and the formats that no reader here can open."""

from pathlib import Path

READABLE_SUFFIXES = frozenset(
    {".svs", ".avs", ".tif", ".tiff", ".btf", ".tf2", ".tf8", ".qptiff", ".ptif", ".ptiff", ".bigtiff", ".ndpi"}
    | {".mrxs", ".scn", ".bif", ".dcm", ".dicom", ".czi", ".vms", ".vmu", ".svslide"}
)
FOREIGN_FORMATS = {
    ".afi": "Aperio AFI",
    ".csp": "CSP",
    ".dmetrix": "DMetrix",
    ".dzi": "Deep Zoom",
    ".ets": "Olympus ETS",
    ".i2syntax": "Philips iSyntax 2",
    ".ibl": "BingLi IBL",
    ".ims": "Imaris",
    ".iris": "Iris",
    ".isyntax": "Philips iSyntax",
    ".j2k": "JPEG 2000",
    ".jp2": "JPEG 2000",
    ".jpx": "JPEG 2000",
    ".kfb": "KFBIO KFB",
    ".kfbf": "KFBIO KFB",
    ".lif": "Leica LIF",
    ".lsm": "Zeiss LSM",
    ".mds": "Motic MDS",
    ".mdsx": "Motic MDSX",
    ".nd2": "Nikon ND2",
    ".ndpis": "Hamamatsu NDPIS",
    ".oib": "Olympus OIB",
    ".oif": "Olympus OIF",
    ".oir": "Olympus OIR",
    ".sdpc": "Sqray SDPC",
    ".szi": "Zipped Deep Zoom",
    ".tmap": "UNIC TMAP",
    ".tron": "Intemedic TRON",
    ".vmic": "PreciPoint VMIC",
    ".vsf": "VMscope VSF",
    ".vsi": "Olympus VSI",
    ".zarr": "Zarr",
    ".zif": "Zoomify ZIF",
    ".zvi": "Zeiss ZVI",
    ".zyp": "Winmedic ZYP",
}
SUFFIXES = READABLE_SUFFIXES | frozenset(FOREIGN_FORMATS)  # of every file that may be a slide. A .zarr is a folder

FOREIGN_STARTS = {
    b'<DataObject ObjectType="DPUfsImport"': ".isyntax",
    b"\0\0\0\x0cjP  ": ".jp2",
    b"\xff\x4f\xff\x51": ".j2k",
    b"SIS\0": ".ets",
}


def foreign_format(path: Path, start: bytes) -> str | None:
    """Name the format of a file that no reader here can open, by its first bytes or else its suffix.

    The suffix counts even for a TIFF: a .vsi is one, but holds only small previews of its slide.
    """
    by_content = (suffix for mark, suffix in FOREIGN_STARTS.items() if start.startswith(mark))
    return FOREIGN_FORMATS.get(next(by_content, path.suffix.lower()))
