"""The manual's page on going live runs in a shell as it is written, between real peers."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
import tomllib

import pydicom
import pytest

from tests.formats import write_dicom
from tests.helpers import tissue
from tests.peers.program import TIED_TO_INPUT, find, free_ports
from tests.service.parts import MODEL, SLIDE
from tests.test_manual import ROOT, code_blocks

PAGE = ROOT / "docs/hospital/go-live.md"


def as_script(blocks, replacements, results):
    """Join the page's blocks. Where a reader would wait for an order's result, the script does."""
    script = "\n".join(blocks)
    for shown, ours in replacements.items():
        assert shown in script
        script = script.replace(shown, ours)
    wait = f"until grep -q \\1 {shlex.quote(str(results))}; do sleep 0.1; done"
    return "set -eo pipefail\n" + re.sub(r"^order (\S+) .*$", rf"\g<0>\n{wait}", script, flags=re.MULTILINE)


def test_the_page_leads_to_results_in_the_laboratory_system_and_the_archive(laboratory, locked_orthanc, tmp_path):
    """test_install.py installs a wheel, so this starts after that step."""
    find("curl", "curl")
    find("mllp_send", "python3-hl7")
    install, *blocks = code_blocks(PAGE.read_text("utf-8"), "sh")
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]
    assert set(re.search(r"\[(.+)]", install)[1].split(",")) <= extras.keys()

    shutil.copy(MODEL, tmp_path / "model.catt")
    (tmp_path / "slides").mkdir()
    shutil.copy(SLIDE, tmp_path / "slides/a.svs")
    scan = write_dicom(tmp_path / "scan", tissue(128, 128), 0.5, (1, 2), PatientID="700123")
    locked_orthanc.put(*scan.iterdir())
    header = pydicom.dcmread(scan / "IM0001")

    http_port, hl7_port = free_ports(2)
    replacements = {
        "localhost:8000": f"localhost:{http_port}",
        "cattctl serve": f"cattctl serve --port {http_port}",
        "port 2575": f"port {hl7_port}",
        "/opt/cattctl/bin": sysconfig.get_path("scripts"),
        "lis.example.org:2576": laboratory.address,
        "https://pacs.example.org/dicom-web": locked_orthanc.url,
        "1.2.3/series/1.2.3.4": f"{header.StudyInstanceUID}/series/{header.SeriesInstanceUID}",
        "cat cattctl-state": "until grep -q 'was delivered to stow' serve.log; do sleep 0.1; done; cat cattctl-state",
        "read -rsp": f"<<<{locked_orthanc.password} read -rsp",
    }
    script = as_script(blocks, replacements, laboratory.folder / "results.jsonl")
    environment = {name: value for name, value in os.environ.items() if not re.search("(?i)_proxy|_token", name)}
    with (tmp_path / "shown.txt").open("w") as shown:
        streams = {"stdin": subprocess.PIPE, "stdout": shown}
        command = [*TIED_TO_INPUT, "bash", "-c", script]
        shell = subprocess.Popen(command, cwd=tmp_path, env=environment, start_new_session=True, **streams)
        with shell.stdin:
            assert shell.wait(300) == 0, (tmp_path / "serve.log").read_text()

    assert (tmp_path / "shown.txt").read_text().count("MSA|AA") == 2
    results = {message["OBR-2"]: message.observations for message in laboratory.results()}
    local = json.loads((tmp_path / "out/a/result.json").read_text())
    assert results["ORD-1"]["PROBABILITY_tumour"] == pytest.approx(local["probabilities"]["tumour"], abs=1e-6)
    assert results["ORD-2"]["REPORT"].startswith(f"http://localhost:{http_port}/")
    assert sorted(each.Modality for each in locked_orthanc.datasets()) == ["OT", "SM", "SM", "SR"]
