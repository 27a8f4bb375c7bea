"""What a table's cell says, however it was typed or exported."""

import re
import unicodedata

# The words for a missing value in spreadsheets, R, pandas, SQL, REDCap, the GDC and cBioPortal, without punctuation.
# "None", "Nil", "Negative", "Other" and "Equivocal" are not among them, because they are findings.
MISSING_WORDS = frozenset(
    {"na", "nan", "nat", "null", "undefined", "nv", "missing", "blank", "empty", "nodata", "pending", "tbd"}
    | {"unknown", "unk", "notknown", "notavailable", "unavailable", "notapplicable", "notreported", "notrecorded"}
    | {"notevaluated", "notassessed", "nottested", "notdone", "notperformed", "notcollected", "notprovided"}
    | {"notstated", "notallowedtocollect", "notspecified", "unspecified", "notdetermined", "notgiven", "notsubmitted"}
    | {"datanotavailable", "novalue", "nask", "asku", "nana", "1ind", "1qnan"}
)
# Dashes, dots or question marks alone (the GDC's '--), MySQL's \N, and marks that TCGA has only in brackets.
MISSING_SIGNS = re.compile(r"'?[-\u2010-\u2015\u2212._? ]*|\\n|\[(discrepancy|completed)\]")
PUNCTUATION = re.compile(r"[][()<>{}#'\"/._ ]|-(?=.)")
# A word after a space may be a unit. Letters that touch the number are a stage, as in 2b, unless they are a length.
MEASUREMENT = re.compile(r"[<>≤≥~]?=? ?([-+]?(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:e[-+]?\d+)?)(?:%|[cm]m| \S+)?")
WHOLE_NUMBER_WITH_POINT = re.compile(r"^(-?\d+)[.,]0{1,2}$")
INVISIBLE = ("Cc", "Cf")  # Unicode's control and format characters


def plain(cell: str) -> str:
    """Drop what cannot be seen, so that two cells that look the same are the same class, patient or site."""
    words = unicodedata.normalize("NFKC", cell).split()
    visible = [letter for letter in " ".join(words) if unicodedata.category(letter) not in INVISIBLE]
    return "".join(visible).strip()


def without_stop(cell: str) -> str:
    """Drop a stray stop or comma after the name of a site or a group, which would make two of one."""
    return plain(cell).rstrip(" .,;") or plain(cell)


def category(cell: str) -> str:
    """Return the text by which classes, sites and folds are compared. It has no capitals, and 1.0 becomes 1."""
    return WHOLE_NUMBER_WITH_POINT.sub(r"\1", plain(cell).casefold())


def is_missing(cell: str) -> bool:
    """Tell whether the cell is empty, or holds a mark for a missing value."""
    text = plain(cell).casefold()
    if MISSING_SIGNS.fullmatch(text) or _is_missing_word(text):
        return True
    return all(_is_missing_word(part) for part in text.split("/"))  # as in "Unknown/Not reported"


def _is_missing_word(text: str) -> bool:
    return PUNCTUATION.sub("", text) in MISSING_WORDS


def is_nameless(cell: str) -> bool:
    """Tell whether the cell names no patient, site or fold. The word None can be a class, but not one of those."""
    return is_missing(cell) or plain(cell).casefold() == "none"


def number_in(cell: str) -> float | None:
    """Return the number that the cell holds, perhaps as a bound or with a unit, such as "<0,5" or "12 mm"."""
    found = MEASUREMENT.fullmatch(category(cell).replace("\u2212", "-"))
    if not found:
        return None
    return float(found[1].replace(",", "."))
