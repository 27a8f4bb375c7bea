"""What the peers have in common: finding a program, choosing its ports, and running it for no longer than the tests."""

import os
import random
import shutil
import signal
import socket
import subprocess
import sysconfig
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest

HOST = "127.0.0.1"
# Below the ports that the system hands out, so that no connection takes a peer's port while the peer is stopped.
PORTS = range(15_000, 32_000)
START_SECONDS = 90
# Runs its arguments, and kills them when its input closes. That happens however the tests end, even by SIGKILL.
TIED_TO_INPUT = ["sh", "-c", 'exec 3<&0; (read -r _ <&3; kill -9 0) & exec "$@" </dev/null 3<&-', "sh"]


def absent(program, package):
    """Skip the test, or fail it if CATTCTL_TEST_PEERS lists the package among those that were installed for it."""
    reason = f"{program} is not installed (package {package})"
    if package in os.environ.get("CATTCTL_TEST_PEERS", "").split():
        pytest.fail(reason)
    pytest.skip(reason)


def find(program, package):
    """Return the program's path. Python's own scripts are passed over, since pynetdicom also has a `storescp`."""
    scripts = Path(sysconfig.get_path("scripts"))
    folders = [folder for folder in os.get_exec_path() if Path(folder) != scripts]
    return shutil.which(program, path=os.pathsep.join([*folders, "/usr/sbin"])) or absent(program, package)


def free_ports(count):
    chance = random.SystemRandom()  # tests seed the usual generator, and every process would draw the same ports
    ports = set()
    while len(ports) < count:
        port = chance.choice(PORTS)
        with suppress(OSError), socket.create_server((HOST, port)):
            ports.add(port)
    return list(ports)


def plain_client(**settings):
    """Return an HTTP client that takes no proxy, and spends no time on loading certificates."""
    return httpx.Client(timeout=60, trust_env=False, verify=False, **settings)


class Peer:
    """A server that can be stopped, and started again on the same port with the same data. `with` runs it."""

    def start(self):
        raise NotImplementedError

    def stop(self):
        raise NotImplementedError

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    @contextmanager
    def down(self):
        """Keep the peer stopped for the length of a `with` block."""
        self.stop()
        try:
            yield
        finally:
            self.start()


class Daemon(Peer):
    """A peer that is one process. It runs in `folder`, and its output goes to the file `log`."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.log = self.folder / "peer.log"
        self._process = None

    def command(self):
        raise NotImplementedError

    def is_ready(self):
        raise NotImplementedError

    def start(self):
        """Start the process unless it is running, and wait until it answers."""
        if self._process:
            return
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(
                [*TIED_TO_INPUT, *map(str, self.command())],
                cwd=self.folder,
                env={"PATH": os.defpath, "HOME": str(self.folder)},  # no proxy, and none of the user's credentials
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        deadline = time.monotonic() + START_SECONDS
        while not self.is_ready():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise RuntimeError(f"{type(self).__name__} did not start:\n{self.log.read_text()[-3000:]}")
            time.sleep(0.05)

    def stop(self):
        """Kill the process, as a crash would."""
        if self._process:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.stdin.close()
            self._process.wait()
            self._process = None
