"""The same pixels in each format that can be written here."""

import imagecodecs
import numpy as np
import pydicom
import tifffile
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate

from tests.helpers import write_slide

SIDE = 128


def squares(pixels):
    padded = np.pad(pixels, ((0, SIDE), (0, SIDE), (0, 0)), constant_values=255)
    rows, columns = (range(0, length, SIDE) for length in pixels.shape[:2])
    return [np.ascontiguousarray(padded[y : y + SIDE, x : x + SIDE]) for y in rows for x in columns]


def ycbcr(pixels):
    matrix = [[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]]
    return np.rint(np.add(pixels @ np.transpose(matrix), (0, 128, 128))).clip(0, 255).astype(np.uint8)


def write_aperio_j2k(path, pixels, mpp, compression, **tags):
    tiles = squares(ycbcr(pixels) if compression == 33003 else pixels)
    coded = (imagecodecs.jpeg2k_encode(tile, codecformat="j2k", mct=compression == 33005) for tile in tiles)
    settings = {"description": f"Aperio Image Library\n|MPP = {mpp}", "metadata": None, "photometric": "rgb", **tags}
    tifffile.imwrite(
        path, coded, shape=pixels.shape, dtype="u1", tile=(SIDE, SIDE), compression=compression, **settings
    )
    return path


def write_tiff(path, pixels, mpp, **settings):
    tifffile.imwrite(path, pixels, resolution=(1e4 / mpp,) * 2, resolutionunit="centimeter", metadata=None, **settings)
    return path


def write_ome(path, pixels, mpp, **tags):
    with tifffile.TiffWriter(path, ome=True) as tiff:
        settings = {"tile": (SIDE, SIDE), "compression": "zlib", "photometric": "rgb", **tags}
        tiff.write(pixels, subifds=1, metadata={"PhysicalSizeX": mpp, "PhysicalSizeY": mpp}, **settings)
        tiff.write(pixels[::4, ::4], subfiletype=1, **settings)
    return path


def write_picture(path, pixels, mpp, iccprofile=None):
    Image.fromarray(pixels).save(path, icc_profile=iccprofile, quality=90)
    return path


def item(**fields):
    dataset = pydicom.Dataset()
    dataset.update(fields)
    return dataset


def write_dicom(folder, pixels, mpp, downsamples=(1, 4), iccprofile=None, syntax=uid.JPEGBaseline8Bit, **fields):
    """A file for each level, named as an archive names them. `fields` go in each header, and None takes one out."""
    folder.mkdir(parents=True, exist_ok=True)
    study, series, reference = (uid.generate_uid(entropy_srcs=[str(folder), name]) for name in "abc")
    for down in downsamples:
        frames, (height, width, _) = squares(level := pixels[::down, ::down]), level.shape
        measures = item(PixelSpacing=[f"{mpp * down / 1000:.8g}"] * 2, SliceThickness=0.001)
        header = item(
            SOPClassUID=uid.VLWholeSlideMicroscopyImageStorage,
            SOPInstanceUID=uid.generate_uid(entropy_srcs=[series, str(down)]),
            StudyInstanceUID=study,
            SeriesInstanceUID=series,
            FrameOfReferenceUID=reference,
            Modality="SM",
            PatientName="secret",
            ImageType=["ORIGINAL", "PRIMARY", "VOLUME", "NONE"],
            DimensionOrganizationType="TILED_FULL",
            ImageOrientationSlide=[0, -1, 0, -1, 0, 0],
            TotalPixelMatrixColumns=width,
            TotalPixelMatrixRows=height,
            NumberOfFrames=len(frames),
            SharedFunctionalGroupsSequence=[item(PixelMeasuresSequence=[measures])],
            OpticalPathSequence=[item(OpticalPathIdentifier="1", ICCProfile=iccprofile)],
            PhotometricInterpretation="YBR_FULL_422" if syntax == uid.JPEGBaseline8Bit else "RGB",
            **dict.fromkeys(["Rows", "Columns"], SIDE),
            **dict.fromkeys(["BitsAllocated", "BitsStored"], 8),
            **dict.fromkeys(["PlanarConfiguration", "PixelRepresentation"], 0),
            SamplesPerPixel=3,
            HighBit=7,
        )
        header.update(fields)
        for name in (name for name, value in fields.items() if value is None):
            del header[name]
        header.PixelData = ENCODERS[syntax](frames)
        header.file_meta = pydicom.dataset.FileMetaDataset(item(TransferSyntaxUID=syntax))
        header.save_as(folder / f"IM{down:04}", enforce_file_format=True)
    return folder


ENCODERS = {
    uid.JPEGBaseline8Bit: lambda frames: encapsulate([imagecodecs.jpeg8_encode(frame, 90) for frame in frames]),
    uid.JPEG2000Lossless: lambda frames: encapsulate([imagecodecs.jpeg2k_encode(x, codecformat="j2k") for x in frames]),
    uid.ExplicitVRLittleEndian: lambda frames: np.stack(frames).tobytes(),
}
TILED = {"tile": (SIDE, SIDE)}
# Each format's file name, writer and the writer's settings.
FORMATS = {
    "svs": ("s.svs", write_slide, {}),
    "svs in RGB": ("s.svs", write_slide, {"codec": "rgb"}),
    "svs in JPEG 2000": ("s.svs", write_aperio_j2k, {"compression": 33005}),
    "svs in JPEG 2000 YCbCr": ("s.svs", write_aperio_j2k, {"compression": 33003}),
    "tiff": ("s.tif", write_tiff, {"compression": "jpeg", **TILED}),
    "tiff in WebP": ("s.tif", write_tiff, {"compression": "webp", **TILED}),
    "tiff in JPEG 2000": ("s.tif", write_tiff, {"compression": "jpeg2000", **TILED}),
    "tiff in strips": ("s.tif", write_tiff, {"compression": "lzw", "rowsperstrip": 16}),
    "tiff in one strip": ("s.tif", write_tiff, {}),
    "ome": ("s.ome.tif", write_ome, {}),
    "dicom": ("s", write_dicom, {}),
    "dicom in JPEG 2000": ("s", write_dicom, {"syntax": uid.JPEG2000Lossless}),
    "dicom uncompressed": ("s", write_dicom, {"syntax": uid.ExplicitVRLittleEndian}),
    "png": ("s.png", write_picture, {}),
    "jpeg": ("s.jpg", write_picture, {}),
}


def write_as(kind, folder, pixels, mpp, **more):
    name, write, settings = FORMATS[kind]
    folder.mkdir(exist_ok=True)
    return write(folder / name, pixels, mpp, **settings | more)
