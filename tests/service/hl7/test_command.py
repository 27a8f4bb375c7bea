"""`cattctl serve` between the orders and the results of python3-hl7."""

import json
import re

import pytest

from benchmarks.service import Server
from tests.helpers import cattctl
from tests.peers.laboratory import order
from tests.service.parts import MODEL, ROOT, SLIDE, until


def test_an_order_outlives_a_kill_and_its_result_is_that_of_the_local_file(tmp_path, root, laboratory, smallest):
    def port():
        return re.search(r"HL7 orders on 127.0.0.1, port (\d+)", server.log.read_text())[1]

    example = (ROOT / "examples/order.hl7").read_text().replace("\n", "\r").replace("||model", "||slide")
    flags = ["--hl7-port", 0, "--hl7-results", laboratory.address, "--hl7-result-type", "OUL^R21"]
    flags += ["--hl7-path-map", f"S:\\scans={root}", "--public-url", "https://cattctl.example.org"]
    with Server(tmp_path, "--model", MODEL, "--root", root, "--threads", 1, *flags) as server:
        (first,) = laboratory.send(port(), example)
        server.kill()
        server.start()
        again, other = laboratory.send(port(), example, order("ORD-2", r"S:\scans\a.svs", priority="S"))
        results = until(lambda: len(by := {each["OBR-2"]: each for each in laboratory.results()}) == 2 and by)
        found = results["ORD-1"].observations
        del server.http.headers["Authorization"]
        report = server.http.get(found["REPORT"].replace("https://cattctl.example.org", server.url))
        assert report.status_code == 200 and "<html" in report.text
    assert [ack["MSA-1"] for ack in (first, again, other)] == ["AA"] * 3
    assert found["JOB"] in first["MSA-3"] and found["JOB"] in again["MSA-3"] and len(server.audit()) == 2
    actions = [json.loads(line) for line in (server.state / "actions.jsonl").read_text().splitlines()]
    assert [line["by"] for line in actions if line["action"] == "submitted"] == ["hl7", "hl7"]
    local = smallest.infer(SLIDE)
    for result in results.values():
        found = result.observations
        assert (result["MSH-9"], result["PID-3"], found["STATUS"]) == ("OUL", "700123", local.status)
        assert found["PREDICTION"] == f"REVIEW NEEDED (uncertain): {local.prediction}"
        assert {name: found[f"PROBABILITY_{name}"] for name in local.probabilities} == local.probabilities


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--hl7-port", "0"], "--hl7-port needs --hl7-results"),
        (["--hl7-results", "127.0.0.1:1", "--hl7-allow", "127.0.0.1"], "--hl7-allow needs --hl7-port"),
        (["--hl7-port", "0", "--hl7-results", "127.0.0.1:1", "--hl7-charset", "EBCDIC"], "8859/1"),
    ],
)
def test_flags_that_cannot_work_are_refused(flags, cause, state):
    refused = cattctl("serve", "--model", MODEL, "--state", state, *flags, status=2)
    assert cause in refused.stderr
