"""What the operator chooses, checked before anything is opened."""

import ipaddress
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from hl7apy import load_library

from cattctl import UsageError
from cattctl.service.hl7.charsets import UTF_8

Network = ipaddress.IPv4Network | ipaddress.IPv6Network

LOOPBACK = (ipaddress.ip_network("127.0.0.0/8"), ipaddress.ip_network("::1"))
NEWEST_VERSION = "2.8.2"  # of those that hl7apy describes


@dataclass(frozen=True)
class Position:
    """Where a value lies in an order, such as SPM-4 or SPM-4.2."""

    segment: str
    field: int
    component: int | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read a position. A local segment, whose name starts with Z, may have any field."""
        match = re.fullmatch(r"([A-Z][A-Z0-9]{2})[-.]([1-9]\d{0,2})(?:\.([1-9]\d?))?", text.upper())
        if match is None:
            raise UsageError(f"{text!r} is not the position of an HL7 field. Write it as SPM-4 or SPM-4.2.")
        segment, number, component = match.groups()
        if not segment.startswith("Z") and f"{segment}_{number}" not in load_library(NEWEST_VERSION).FIELDS:
            raise UsageError(f"HL7 has no field {segment}-{number}.")
        return cls(segment, int(number), int(component) if component else None)

    def __str__(self) -> str:
        return f"{self.segment}-{self.field}" + (f".{self.component}" if self.component else "")


MODEL = Position("SPM", 4)
SLIDE = Position("OBR", 13)
ACCESSION = (Position("SPM", 30), Position("SAC", 2), Position("SPM", 2))


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """How one laboratory writes its orders."""

    model: Position = MODEL
    slide: Position = SLIDE
    accession: Sequence[Position] = ACCESSION  # the first that has text
    processing_id: str = "P"
    charset: str = UTF_8  # of a message that names none
    path_map: Mapping[str, str] = field(default_factory=dict)  # from the laboratory's folders to ours
    unchecked: Collection[str] = ()  # `patient` or `accession`, if the slides' DICOM headers number it another way


@dataclass(frozen=True)
class Listening:
    """Where orders are taken, and from whom."""

    host: str
    port: int
    senders: Sequence[Network] = LOOPBACK

    @classmethod
    def parse(cls, host: str | None, port: int, allowed: Sequence[str]) -> Self:
        """Listen on loopback, unless other senders are named."""
        try:
            senders = [ipaddress.ip_network(each) for each in allowed]
        except ValueError as error:
            raise UsageError(f"--hl7-allow takes an IP address, or a network such as 10.1.2.0/24: {error}.") from None
        try:
            address = ipaddress.ip_address(host or _host_for(senders))
        except ValueError:
            raise UsageError("--hl7-host must be an IP address of this machine.") from None
        if not senders and not address.is_loopback:
            raise UsageError(
                f"Other machines could reach {host}, and MLLP has no password. Name them with --hl7-allow."
            )
        return cls(str(address), port, senders or LOOPBACK)

    def allows(self, peer: str) -> bool:
        """Tell whether this address may send orders."""
        address = ipaddress.ip_address(peer)
        unmapped = getattr(address, "ipv4_mapped", None) or address  # as IPv4 looks on a socket for both kinds
        return any(unmapped in network for network in self.senders)


def _host_for(senders: Sequence[Network]) -> str:
    """Return the narrowest address that all the senders can reach."""
    versions = {network.version for network in senders}
    if all(network.is_loopback for network in senders):
        return "::1" if versions == {6} else "127.0.0.1"
    return "::" if 6 in versions else "0.0.0.0"


def parse_address(text: str) -> tuple[str, int]:
    """Read HOST:PORT, in which an IPv6 address has brackets."""
    match = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+)):(\d{1,5})", text, re.ASCII)
    if match is None or not 0 < int(match[3]) < 65536:
        raise UsageError("--hl7-results must be HOST:PORT, such as lis.example.org:2576.")
    return match[1] or match[2], int(match[3])
