"""What a TIFF's tags and descriptions say: its pixel size, and what each page is."""

import codecs
import re
from dataclasses import dataclass
from xml.etree import ElementTree

from tifffile import RESUNIT, TiffPage

from cattctl.engine.slides.base import parse_mpp, resolution_mpp

Mpp = tuple[float, float]

MICRONS = {"um": 1, "micron": 1, "\\u00B5m": 1, "nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6}
PHOTOGRAPH = r"label|macro|overview|thumbnail|preview"
NDPI_MAGNIFICATION, NDPI_DEPTH = 65421, 65424
MACRO_SUBFILE = 9


@dataclass(frozen=True)
class OmeImage:
    name: str
    pixels: dict[str, str]  # the attributes of its Pixels element

    def count(self, axis: str) -> int:
        return int(self.pixels.get(f"Size{axis}", 1))

    def fits(self, page: TiffPage) -> bool:
        return (self.count("X"), self.count("Y")) == (page.imagewidth, page.imagelength)

    @property
    def is_photograph(self) -> bool:
        """Bio-Formats names them so, after the name of the file if at all."""
        return bool(re.search(rf"(^|[\s#-])({PHOTOGRAPH})([ _]?image)?\W*$", self.name, re.IGNORECASE))

    @property
    def mpp(self) -> Mpp | None:
        mpp = parse_mpp(self.pixels.get("PhysicalSizeX"), self.pixels.get("PhysicalSizeY"))
        x, y = (_microns(self.pixels.get(f"PhysicalSize{axis}Unit", "um")) for axis in "XY")
        return (mpp[0] * x, mpp[1] * y) if mpp and x and y else None


def mend_description(page: TiffPage) -> None:
    """Give tifffile the description that it drops if the code page is unknown. Only its ASCII matters here."""
    text = page.tags.valueof("ImageDescription")
    if isinstance(text, bytes):
        is_wide = text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        page.description = text.decode("utf-16" if is_wide else "latin-1", "replace").strip("\0 \r\n")


def ome_images(first: TiffPage) -> list[OmeImage]:
    if not first.is_ome:
        return []
    images = _parse_xml(first.description).iterfind(".//{*}Image")
    return [OmeImage(x.get("Name", ""), pixels.attrib) for x in images for pixels in x.iterfind("{*}Pixels")]


def is_photograph(page: TiffPage) -> bool:
    """Tell whether a page calls itself a label, or a photograph of the whole glass."""
    if page.subfiletype == MACRO_SUBFILE or page.tags.valueof(NDPI_MAGNIFICATION, 1) < 0:
        return True
    if page.is_svs:  # its first line names the software, and its second the image
        names = page.description.splitlines()[1:2]
    else:
        names = re.findall(r"<ImageType>(\w+)<", page.description) or [page.description]
    names.append(str(page.tags.valueof("PageName", "")))
    return any(re.match(rf"\s*({PHOTOGRAPH})(\b|_?image)", name, re.IGNORECASE) for name in names)


def aperio_field(page: TiffPage, name: str) -> str | None:
    match = re.search(rf"\|\s*{name}\s*=([^|]*)", page.description) if page.is_svs else None
    return match[1] if match else None


def philips_spacings(first: TiffPage) -> tuple[Mpp | None, list[Mpp | None]]:
    """Return the scan's microns per pixel, and the rounder values of its levels, which give their scales."""
    images = _parse_xml(first.description).iterfind("Attribute[@Name='PIM_DP_SCANNED_IMAGES']/Array/DataObject")
    scans = [image for image in images if image.findtext("Attribute[@Name='PIM_DP_IMAGE_TYPE']") == "WSI"]
    if len(scans) != 1:
        raise ValueError(f"it describes {len(scans)} scans, not one")
    levels = [_philips_mpp(x) for x in scans[0].iterfind(".//DataObject[@ObjectType='PixelDataRepresentation']")]
    return _philips_mpp(scans[0]) or next(iter(levels), None), levels


def tagged_mpp(page: TiffPage, first: TiffPage) -> Mpp | None:
    """Return the microns per pixel by a page's resolution tags. ImageJ gives their unit in the first description."""
    x, y = (page.tags.valueof(name, (0, 1)) for name in ("XResolution", "YResolution"))
    if not all((*x, *y)):
        return None
    imagej_unit = re.search(r"^unit=(.*)$", first.description, re.MULTILINE) if first.is_imagej else None
    if imagej_unit and (microns := _microns(imagej_unit[1].strip())):
        return microns * x[1] / x[0], microns * y[1] / y[0]
    unit = {RESUNIT.INCH: "inch", RESUNIT.CENTIMETER: "centimeter"}.get(page.tags.valueof("ResolutionUnit"))
    return resolution_mpp(unit, x[0] / x[1], y[0] / y[1])


def _microns(unit: str) -> float | None:
    """Return a unit's length. The sign for micro is another character, or two, in each code page."""
    return 1 if re.fullmatch(r"[^\0-\x7f]{1,2}m", unit) else MICRONS.get(unit)


def _philips_mpp(image: ElementTree.Element) -> Mpp | None:
    millimetres = (image.findtext("Attribute[@Name='DICOM_PIXEL_SPACING']") or "").replace('"', " ").split()
    spacing = parse_mpp(*reversed(millimetres)) if len(millimetres) == 2 else None
    return (1000 * spacing[0], 1000 * spacing[1]) if spacing else None


def _parse_xml(text: str) -> ElementTree.Element:
    """Parse text that is decoded already, whatever encoding it declares and whatever controls it holds."""
    return ElementTree.fromstring(re.sub(r"^[^<]*(<\?xml[^>]*>)?|[\0-\x08\x0b\x0c\x0e-\x1f]", "", text))
