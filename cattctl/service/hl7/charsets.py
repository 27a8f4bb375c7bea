"""The character sets that MSH-18 may name."""

from cattctl import UsageError

UTF_8 = "UNICODE UTF-8"

# Python's codec for each name of HL7's table 0211. UTF-16 and UTF-32 are left out, since MLLP cannot frame them.
CODECS = {
    "ASCII": "ascii",
    UTF_8: "utf-8",
    **{f"8859/{part}": f"iso8859-{part}" for part in (*range(1, 10), 15)},
    "GB 18030-2000": "gb18030",
    "KS X 1001": "euc-kr",
    "BIG-5": "big5",
    # The table lacks these names, but systems send them.
    "UTF-8": "utf-8",
    "ISO-8859-1": "iso8859-1",
    "WINDOWS-1252": "cp1252",
}


def parse_charset(name: str) -> str:
    """Return the name of a character set as `CODECS` has it."""
    if name.upper() not in CODECS:
        raise UsageError(f"--hl7-charset must be one of: {', '.join(CODECS)}.")
    return name.upper()
