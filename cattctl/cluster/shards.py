"""A cohort in parts, for machines that share nothing but its files."""

import hashlib
import os
from collections.abc import Iterable

from cattctl import Request, named


def shard(requests: Iterable[Request], number: int, count: int) -> list[Request]:
    """Return the inputs whose names fall to this shard. 0 is the last, so arrays may start there.

    An input's shard does not depend on the others, so shards agree even if they list a folder as it grows. Inputs
    of one name share a shard, which numbers them.
    """
    return [request for request in requests if _hash_of_name(request) % count == (number - 1) % count]


def _hash_of_name(request: Request) -> int:
    (alone,) = named([request])
    name = f"{alone.subfolder}/{alone.name}".casefold()
    return int.from_bytes(hashlib.sha256(os.fsencode(name)).digest()[:8])
