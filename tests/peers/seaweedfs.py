"""SeaweedFS, which speaks S3."""

import json
from pathlib import Path

import httpx
from obstore.store import S3Store

from tests.peers.program import HOST, Daemon, find, free_ports, plain_client

PORT_FLAGS = [f"{part}.{port}" for part in ("s3", "filer", "master", "volume") for port in ("port", "port.grpc")]


class SeaweedFS(Daemon):
    """An S3 server at `endpoint`, with one empty `bucket`. It refuses requests that are not signed with its key.

    After a start, it holds back most writes for 15 seconds, and no flag shortens that. Reads do not wait.
    """

    bucket = "slides"
    region = "us-east-1"
    access_key = "test-access-key"
    secret_key = "test-secret-key"

    def __init__(self, folder):
        self._program = find("weed", "seaweedfs")
        super().__init__(folder)
        self._ports = dict(zip(PORT_FLAGS, free_ports(len(PORT_FLAGS)), strict=True))
        self.port = self._ports["s3.port"]
        self.endpoint = f"http://{HOST}:{self.port}"
        # The settings by which the AWS tools, and those that follow them, find this server.
        self.environment = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_REGION": self.region,
            "AWS_ACCESS_KEY_ID": self.access_key,
            "AWS_SECRET_ACCESS_KEY": self.secret_key,
        }
        self.store = S3Store(
            self.bucket,
            endpoint=self.endpoint,
            region=self.region,
            access_key_id=self.access_key,
            secret_access_key=self.secret_key,
            client_options={"allow_http": True},
        )
        self._http = plain_client()
        key = {"accessKey": self.access_key, "secretKey": self.secret_key}
        identity = {"name": "test", "credentials": [key], "actions": ["Admin", "Read", "Write", "List"]}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))

    def command(self):
        return [
            self._program,
            "server",
            "-dir=.",
            f"-ip={HOST}",
            f"-ip.bind={HOST}",
            *(f"-{flag}={port}" for flag, port in self._ports.items()),
            "-master.telemetry=false",
            "-master.peers=none",  # or it waits to be elected
            "-master.volumeSizeLimitMB=1024",
            "-volume.max=100",
            "-volume.minFreeSpace=1MiB",
            "-filer.localSocket=filer.sock",
            "-s3",
            "-s3.config=s3.json",
            "-s3.localSocket=s3.sock",
            "-s3.port.iceberg=0",
        ]

    def is_ready(self):
        try:
            return self._http.get(f"{self.endpoint}/status").is_success
        except httpx.TransportError:
            return False

    def start(self):
        super().start()
        self.make_bucket(self.bucket)

    def stop(self):
        super().stop()
        for port in self._ports.values():
            for socket in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):  # no flag moves these
                socket.unlink()

    def make_bucket(self, name):
        """Make a bucket unless it is there. To SeaweedFS it is a folder."""
        answer = self._http.post(f"http://{HOST}:{self._ports['filer.port']}/buckets/{name}/")
        assert answer.status_code in (201, 409), answer.text

    def put(self, key, content):
        """Store bytes or a file, and return the object's address."""
        self.store.put(key, content)
        return f"s3://{self.bucket}/{key}"

    def clear(self):
        for entry in self.store.list().collect():
            self.store.delete(entry["path"])
