"""The flags of `serve` for HL7 orders and results."""

from dataclasses import dataclass, fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import click
from click.core import ParameterSource

from cattctl.cli import options
from cattctl.errors import UsageError, require_extra

if TYPE_CHECKING:
    from cattctl.service.delivery.destination import Destination
    from cattctl.service.http.access import Access
    from cattctl.service.http.server import Door

flags = options.together(
    click.option(
        "--hl7-port",
        type=click.IntRange(0, 65535),
        metavar="PORT",
        help="Take HL7 orders (OML^O33) over MLLP on this port.",
    ),
    click.option("--hl7-results", metavar="HOST:PORT", help="Send each HL7 order's result to this MLLP listener."),
    click.option(
        "--hl7-result-type",
        type=click.Choice(["ORU^R01", "OUL^R21"]),
        default="ORU^R01",
        help="The message that an HL7 result is sent as.",
    ),
    click.option(
        "--hl7-allow",
        metavar="ADDRESS",
        multiple=True,
        help="Take HL7 orders from this IP address or network. Repeat it for several.  [default: this machine]",
    ),
    click.option(
        "--hl7-host",
        metavar="ADDRESS",
        help="The address to take HL7 orders on.  [default: loopback, or all if --hl7-allow names another machine]",
    ),
    click.option("--hl7-model-field", metavar="FIELD", default="SPM-4", help="Where an HL7 order names its bundle."),
    click.option(
        "--hl7-slide-field", metavar="FIELD", default="OBR-13", help="Where an HL7 order has its slide's path."
    ),
    click.option(
        "--hl7-accession-field",
        metavar="FIELD",
        help="Where an HL7 order has its accession number.  [default: SPM-30, or else SAC-2, or else SPM-2]",
    ),
    click.option(
        "--hl7-path-map",
        metavar="THEIRS=OURS",
        multiple=True,
        help=r"Where a folder that HL7 orders name is on this machine, as in '\\server\scans=/mnt/scans'.",
    ),
    click.option(
        "--hl7-unchecked",
        type=click.Choice(["patient", "accession"]),
        multiple=True,
        help="Score an HL7 order's DICOM slide even if this id in its header is not the order's.",
    ),
    click.option(
        "--hl7-processing-id",
        type=click.Choice(["P", "T", "D"]),
        default="P",
        help="Take only HL7 orders with this in MSH-11: production, training or debugging.",
    ),
    click.option(
        "--hl7-charset",
        metavar="NAME",
        default="UNICODE UTF-8",
        help="The character set of an HL7 order whose MSH-18 is empty, such as 8859/1.",
    ),
)


@dataclass(frozen=True, kw_only=True)
class Hl7Flags:
    """The values of the flags, each without its `hl7_`."""

    port: int | None
    results: str | None
    result_type: str
    allow: tuple[str, ...]
    host: str | None
    model_field: str
    slide_field: str
    accession_field: str | None
    path_map: tuple[str, ...]
    unchecked: tuple[str, ...]
    processing_id: str
    charset: str

    @classmethod
    def take(cls, settings: dict[str, Any]) -> Self:
        """Take the flags out of a command's settings, and refuse those that would be ignored."""
        taken = cls(**{field.name: settings.pop(f"hl7_{field.name}") for field in fields(cls)})
        source_of = click.get_current_context().get_parameter_source
        given = [field.name for field in fields(cls) if source_of(f"hl7_{field.name}") != ParameterSource.DEFAULT]
        for name in given:
            needed = "results" if name in ("port", "results", "result_type") else "port"
            if needed not in given:
                raise UsageError(f"--hl7-{name.replace('_', '-')} needs --hl7-{needed}.")
        if given:
            require_extra("hl7", "HL7")
        return taken

    def destinations(self, access: "Access") -> "list[Destination]":
        """Return the laboratory's system, if results go to one."""
        if self.results is None:
            return []
        from cattctl.service.hl7.sender import Laboratory
        from cattctl.service.hl7.settings import parse_address
        from cattctl.service.http.tokens import HL7

        return [Laboratory(*parse_address(self.results), self.result_type, partial(access.public_link, by=HL7))]

    def doors(self) -> "list[Door]":
        """Return what takes orders, if there is a port for them."""
        if self.port is None:
            return []
        from cattctl.service.hl7.charsets import parse_charset
        from cattctl.service.hl7.listener import taking_orders
        from cattctl.service.hl7.paths import parse_path_map
        from cattctl.service.hl7.settings import Dialect, Listening, Position

        dialect = Dialect(
            model=Position.parse(self.model_field),
            slide=Position.parse(self.slide_field),
            processing_id=self.processing_id,
            charset=parse_charset(self.charset),
            path_map=parse_path_map(self.path_map),
            unchecked=self.unchecked,
        )
        if self.accession_field:
            dialect = replace(dialect, accession=[Position.parse(self.accession_field)])
        return [partial(taking_orders, Listening.parse(self.host, self.port, self.allow), dialect)]
