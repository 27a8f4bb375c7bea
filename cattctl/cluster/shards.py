"""A cohort in parts, for machines that share nothing but its files."""

from collections.abc import Iterable

from cattctl import Request, named


def shard(requests: Iterable[Request], number: int, count: int) -> list[Request]:
    """Names are given over the whole cohort, so no two shards share one. 0 is the last, so arrays may start there."""
    return named(requests)[(number - 1) % count :: count]
