"""Orders from a laboratory's system through the real command, while it is killed and each of its peers goes down."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pydicom
import pytest

from benchmarks.service import Server, until
from cattctl import Result
from tests.engine.stores.parts import use_s3
from tests.formats import write_dicom
from tests.helpers import tissue, write_slide
from tests.peers.laboratory import order
from tests.service.parts import MODEL

WAVES = 5
KILLS = 2
PATIENCE = 300  # seconds. After an outage, a job or a delivery may wait for a minute
SAME_AS_LOCAL = ("status", "reasons", "prediction", "probabilities", "tiles", "top_tiles")


@dataclass
class Case:
    number: str  # of its order
    url: str
    local: Result  # of its file on the disk
    folder: Path  # of that result

    @property
    def is_in_bucket(self):
        return self.url.startswith("s3:")

    @property
    def dicom_files(self):
        return sorted(self.folder.glob("dicom/*.dcm"))


def stored_case(index, seaweedfs, orthanc, engine, folder):
    """Draw a slide unlike any other. Half of them go to the archive, and the rest to the bucket, as SVS or DICOM."""
    number = f"ORD-{index}"
    pixels = tissue(128, 128, seed=index)
    if index % 4 == 1:
        slide = write_slide(folder / f"{index}.svs", pixels)
        url = seaweedfs.put(slide.name, slide)
    else:
        slide = write_dicom(folder / str(index), pixels, 0.5, (1, 2), PatientID=number, AccessionNumber=f"ACC-{number}")
        if index % 4 == 3:
            for level in slide.iterdir():
                seaweedfs.put(f"{index}/{level.name}", level)
            url = f"s3://{seaweedfs.bucket}/{index}/"
        else:
            orthanc.put(*slide.iterdir())
            header = pydicom.dcmread(slide / "IM0001")
            url = f"{orthanc.url}/studies/{header.StudyInstanceUID}/series/{header.SeriesInstanceUID}"
    (local,) = engine.infer_many([slide], output=folder / "local")
    return Case(number, url, local, folder / "local" / local.slide)


class Hospital:
    """Sends orders to the server, and remembers what it was told."""

    def __init__(self, server, laboratory):
        self.server, self.laboratory = server, laboratory
        self.jobs = {}  # the id that each order was acknowledged with
        self.earlier_logs = ""

    @property
    def log(self):
        return self.earlier_logs + self.server.log.read_text()

    def order(self, cases):
        port = re.search(r"HL7 orders on 127.0.0.1, port (\d+)", self.server.log.read_text())[1]
        orders = [order(case.number, case.url, name="Privatus", patient=case.number) for case in cases]
        acks = self.laboratory.send(port, *orders)
        for case, ack in zip(cases, acks, strict=True):
            assert ack["MSA-1"] == "AA"
            job = re.search("[0-9a-f]{32}", ack["MSA-3"])[0]
            assert self.jobs.setdefault(case.number, job) == job

    def scored(self, cases):
        ended = {line["job"] for line in self.server.audit()}
        return [case for case in cases if self.jobs[case.number] in ended]

    def kill_and_start(self, cases):
        """Once half of these are scored, kill the server while it encodes a slide. If it outruns us, kill it idle."""

        def is_encoding():
            running = self.server.ask("GET", "/v1/jobs", params={"state": "running"})["jobs"]
            return any(job["progress"] for job in running)

        until(lambda: len(self.scored(cases)) >= len(cases) // 2, PATIENCE)
        until(lambda: is_encoding() or self.scored(cases) == cases, PATIENCE, pause=0.01)
        self.server.kill()
        self.earlier_logs = self.log
        self.server.start()

    def wait_until_scored(self, cases):
        until(lambda: self.scored(cases) == cases, PATIENCE)

    def wait_for_log(self, words):
        until(lambda: words in self.log, PATIENCE)

    def deliveries(self, case):
        found = self.server.ask("GET", f"/v1/jobs/{self.jobs[case.number]}/deliveries")
        return {name: delivery["state"] for name, delivery in found.items()}


def endure(hospital, waves, seaweedfs, orthanc, storescp):
    """Each step starts with work of the last one under way, and ends once its fault has been felt."""
    first, second, third, fourth, fifth = waves
    hospital.order(first)
    hospital.kill_and_start(first)
    hospital.order(first)  # as a sender does that has missed its answers

    with seaweedfs.down():
        hospital.order(second)
        hospital.wait_for_log("(store_down)")
        hospital.wait_until_scored([case for case in second if not case.is_in_bucket])

    with orthanc.down():
        hospital.order(third)
        hospital.kill_and_start([case for case in third if case.is_in_bucket])
        hospital.wait_for_log("was not delivered to stow")

    with storescp.down():
        hospital.order(fourth)
        hospital.wait_for_log("was not delivered to c-store")

    with hospital.laboratory.down():
        hospital.order(fifth)
        hospital.wait_for_log("was not delivered to hl7")


def results_by_order(datasets):
    found = {}
    for dataset in datasets:
        if dataset.Modality != "SM":
            found.setdefault(dataset.PatientID, []).append(dataset)
    return found


@pytest.mark.parametrize("count", [20, pytest.param(100, marks=pytest.mark.slow)])
def test_every_order_gets_its_result_through_kills_and_outages(
    count, seaweedfs, orthanc, storescp, laboratory, smallest, tmp_path, monkeypatch
):
    use_s3(monkeypatch, tmp_path, seaweedfs.environment)
    cases = [stored_case(index, seaweedfs, orthanc, smallest, tmp_path) for index in range(count)]
    assert len({str(case.local.probabilities) for case in cases}) == count  # so a mix-up would show
    size = count // WAVES
    waves = [cases[start : start + size] for start in range(0, count, size)]

    flags = ["--model", MODEL, "--threads", 1, "--store", f"s3://{seaweedfs.bucket}", "--store", orthanc.url]
    flags += ["--hl7-port", 0, "--hl7-results", laboratory.address, "--stow", orthanc.url]
    flags += ["--c-store", f"{storescp.title}@{storescp.host}:{storescp.port}"]
    with Server(tmp_path, *flags) as server:
        hospital = Hospital(server, laboratory)
        endure(hospital, waves, seaweedfs, orthanc, storescp)
        hospital.wait_until_scored(cases)
        for case in cases:
            until(lambda case=case: "owed" not in hospital.deliveries(case).values(), PATIENCE, pause=0.25)
            destinations = ["hl7", "stow", "c-store"] if case.dicom_files else ["hl7"]
            assert hospital.deliveries(case) == dict.fromkeys(destinations, "delivered")
            job = server.ask("GET", f"/v1/jobs/{hospital.jobs[case.number]}")
            local = case.local.to_dict()
            assert [job["result"][name] for name in SAME_AS_LOCAL] == [local[name] for name in SAME_AS_LOCAL]
    assert sorted(line["job"] for line in server.audit()) == sorted(hospital.jobs.values())
    assert not [path for path in server.state.glob("downloads/**/*") if path.is_file() and path.stat().st_size]
    assert not any(word in hospital.log for word in ("Traceback", "Privatus", "ORD-", seaweedfs.secret_key))

    # A message that was sent just before a kill or an outage may come again, and then has the same control id.
    messages = laboratory.results()
    assert len({message["MSH-10"] for message in messages}) == count and len(messages) <= count + KILLS + 1
    assert {message["OBR-2"] for message in messages} == hospital.jobs.keys()
    by_number = {case.number: case for case in cases}
    for message in messages:
        local, found = by_number[message["OBR-2"]].local, message.observations
        assert (found["JOB"], found["STATUS"]) == (hospital.jobs[message["OBR-2"]], local.status)
        assert {name: found[f"PROBABILITY_{name}"] for name in local.probabilities} == local.probabilities

    archived, received = results_by_order(orthanc.datasets()), results_by_order(storescp.datasets())
    assert archived.keys() == received.keys() == {case.number for case in cases if case.dicom_files}
    for number, datasets in archived.items():
        assert Counter(dataset.Modality for dataset in datasets) == {"SR": 1, "OT": 1}
        assert {each.SOPInstanceUID for each in received[number]} == {each.SOPInstanceUID for each in datasets}
        (heatmap,) = [dataset for dataset in datasets if dataset.Modality == "OT"]
        local_heatmap = pydicom.dcmread(by_number[number].folder / "dicom/viewer_map.dcm")
        assert (heatmap.pixel_array == local_heatmap.pixel_array).all()
    assert len(storescp.files()) <= 2 * (len(received) + KILLS + 1)
