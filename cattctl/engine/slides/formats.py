"""The names that slide files go by, and the formats that no reader here can open."""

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
