"""What the tests of HL7 share."""

from hypothesis import strategies as st

NAME = "a|b^c~d\\e&f\\F\\\r\nMSH|\x0b\x1c\r<b>Łü 王"
PIECES = [*"|^~\\&\r\n\x0b\x1c\x00", "\\F\\", "\\X41\\", "\\.br\\", "<b>", "ü", "王", "\u2028", "\nOBX|"]
AWKWARD = st.lists(st.sampled_from(PIECES) | st.integers(0, 0xD7FF).map(chr), max_size=12).map("".join)


def with_header(message, fields):
    """Return the message with these fields of MSH set, by their numbers."""
    header, rest = message.split("\r", 1)
    values = header.split("|") + [""] * 8
    for number, value in fields.items():
        values[number - 1] = value
    return "|".join(values).rstrip("|") + "\r" + rest
