"""A laboratory's system, which sends HL7 orders and takes their results. It shares no code with ours."""

import json
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

from tests.peers.program import HOST, Daemon, absent, free_ports

PYTHON = ["/usr/bin/python3", "-I", "-B"]
PROGRAM = Path(__file__).with_name("laboratory_program.py")
ESCAPES = {"|": "F", "^": "S", "~": "R", "\\": "E", "&": "T"} | {chr(code): f"X{code:02X}" for code in range(32)}


def escaped(text):
    return "".join(f"\\{ESCAPES[letter]}\\" if letter in ESCAPES else letter for letter in text)


def order(
    number="ORD-1",
    slide="a.svs",
    model="",
    control_id=None,
    control="NW",
    priority="R",
    name="Example",
    patient="700123",
):
    """Return an OML^O33 message. The accession number is ACC- and the order's number."""
    number, slide, model, name = map(escaped, (number, slide, model, name))
    segments = [
        f"MSH|^~\\&|LIS|LAB|CATT|PATH|20260302091500||OML^O33^OML_O33|{control_id or number}|P|2.5.1",
        f"PID|1||{patient}^^^HOSPITAL^MR||{name}^Erika||19600101|F|||1 Private Road",
        f"SPM|1|ACC-{number}||{model}",
        f"ORC|{control}|{number}",
        f"TQ1|1||||||||{priority}",
        f"OBR|1|{number}||AI1^Slide score^L|||||||||{slide}",
    ]
    return "\r".join(segments) + "\r"


class Message:
    """A message as python3-hl7 read it. `message["OBR-2"]` and `message["PID-5.2"]` are unescaped text."""

    def __init__(self, line):
        read = json.loads(line)
        self.text, self.segments, self.answer = read["text"], read["segments"], read.get("answer")

    def __getitem__(self, position):
        name, _, place = position.partition("-")
        field, _, component = place.partition(".")
        segment = next(segment for segment in self.segments if segment[0] == name)
        return segment[int(field)][int(component or 1) - 1] if int(field) < len(segment) else ""

    @property
    def observations(self):
        """Return OBX-5 by OBX-3's code, as a float if it is a number."""
        found = [segment for segment in self.segments if segment[0] == "OBX"]
        return {obx[3][0]: float(obx[5][0]) if obx[2] == ["NM"] else obx[5][0] for obx in found}


class Laboratory(Daemon):
    """It takes results at `address`, and keeps every one, even if it was sent before or is not acknowledged."""

    def __init__(self, folder):
        if (
            not Path(PYTHON[0]).exists()
            or subprocess.run([*PYTHON, "-c", "import hl7.mllp"], capture_output=True).returncode
        ):
            absent("python3-hl7's parser", "python3-hl7")
        super().__init__(folder)
        (self.port,) = free_ports(1)
        self.address = f"{HOST}:{self.port}"
        self.clear()

    def command(self):
        return [*PYTHON, PROGRAM, "listen", self.port]

    def is_ready(self):
        with suppress(OSError), socket.create_connection((HOST, self.port)):
            return True
        return False

    def clear(self):
        (self.folder / "results.jsonl").write_text("")
        self.answer_with("AA")

    def answer_with(self, answer):
        """Choose how results are acknowledged: with a code for MSA-1, "other id" or "hang up"."""
        (self.folder / "answer.new").write_text(answer)
        (self.folder / "answer.new").replace(self.folder / "answer.txt")

    def results(self):
        *whole_lines, _ = (self.folder / "results.jsonl").read_text().split("\n")
        return [Message(line) for line in whole_lines]

    def send(self, port, *messages):
        """Send messages on one connection, and return their acknowledgements. Raise ConnectionError if one has none."""
        command = [*PYTHON, PROGRAM, "send", str(port)]
        sent = subprocess.run(command, input=json.dumps(messages), capture_output=True, text=True)
        if sent.returncode:
            raise ConnectionError(sent.stderr)
        return [Message(line) for line in sent.stdout.splitlines()]
