"""Orthanc, an archive, with its DICOMweb plug-in."""

import io
import json
from pathlib import Path

import httpx
import pydicom

from tests.peers.program import HOST, Daemon, absent, find, free_ports, plain_client

PLUGIN = Path("/usr/share/orthanc/plugins/libOrthancDicomWeb.so")


class Orthanc(Daemon):
    """An empty archive whose DICOMweb root is `url`.

    With a `password`, it asks for that of `user`. With `c_store`, it also takes C-STORE on `dicom_port`, as `title`.
    Orthanc cannot be told which address to listen on. It refuses HTTP from other machines, and DICOM is off by default.
    """

    user = "cattctl"
    title = "ORTHANC"

    def __init__(self, folder, password=None, c_store=False):
        self._program = find("Orthanc", "orthanc")
        if not PLUGIN.exists():
            absent("Orthanc's DICOMweb plug-in", "orthanc-dicomweb")
        super().__init__(folder)
        self.password = password
        self.port, self.dicom_port = free_ports(2)
        self.url = f"http://{HOST}:{self.port}/dicom-web"
        # For Orthanc's own API, by which a test fills and inspects the archive without the client that it tests.
        self.api = plain_client(base_url=f"http://{HOST}:{self.port}", auth=(self.user, password) if password else None)
        settings = {
            "Plugins": [str(PLUGIN)],
            "HttpPort": self.port,
            "HttpThreadsCount": 8,
            "RemoteAccessAllowed": False,
            "AuthenticationEnabled": bool(password),
            "RegisteredUsers": {self.user: password} if password else {},
            "DicomServerEnabled": c_store,
            "DicomPort": self.dicom_port,
            "DicomAet": self.title,
            "DicomCheckCalledAet": True,
            "SyncStorageArea": False,
            "DicomWeb": {"Enable": True, "Root": "/dicom-web/", "Host": f"{HOST}:{self.port}"},
        }
        (self.folder / "orthanc.json").write_text(json.dumps(settings))

    def command(self):
        return self._program, "--no-jobs", self.folder / "orthanc.json"

    def is_ready(self):
        try:
            return self.api.get("/system").is_success
        except httpx.TransportError:
            return False

    def put(self, *paths):
        """Store DICOM files."""
        for path in paths:
            self.api.post("/instances", content=Path(path).read_bytes()).raise_for_status()

    def datasets(self):
        """Return every instance that the archive holds."""
        files = (self.api.get(f"/instances/{name}/file").content for name in self.api.get("/instances").json())
        return [pydicom.dcmread(io.BytesIO(file)) for file in files]

    def clear(self):
        for patient in self.api.get("/patients").json():
            self.api.delete(f"/patients/{patient}").raise_for_status()
