"""Taking the one part out of a multipart body as it arrives. dicomweb-client would hold the whole part in memory."""

from collections.abc import Generator, Iterable

LONGEST_HEADING = 1 << 16  # bytes before the part's content


def only_part(blocks: Iterable[bytes], boundary: bytes) -> Generator[bytes]:
    """Yield the content of the body's part. Raise `ValueError` at its end unless it was whole, and the only one."""
    delimiter = b"\r\n--" + boundary
    arriving = iter(blocks)

    def more() -> bytes:
        block = next(arriving, None)
        if block is None:
            raise ValueError("The body ends early.")
        return block

    pending = b"\r\n"  # since the first delimiter may stand at the very start
    while (start := _content_start(pending, delimiter)) is None:
        if len(pending) > LONGEST_HEADING:
            raise ValueError("The body has no part.")
        pending += more()
    pending = pending[start:]

    while (end := pending.find(delimiter)) < 0:
        yield pending[: -len(delimiter)]  # the rest may be the start of the delimiter
        pending = pending[-len(delimiter) :] + more()
    yield pending[:end]

    after = pending[end + len(delimiter) :]
    while len(after) < 2:
        after += more()
    if not after.startswith(b"--"):
        raise ValueError("The body has several parts.")


def _content_start(text: bytes, delimiter: bytes) -> int | None:
    """Return where the first part's content starts, once its headers have arrived."""
    opening = text.find(delimiter)
    blank_line = text.find(b"\r\n\r\n", opening + len(delimiter)) if opening >= 0 else -1
    return blank_line + 4 if blank_line >= 0 else None
