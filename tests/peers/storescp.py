"""DCMTK's storescp, which takes C-STORE."""

import socketserver
import subprocess
import threading
from pathlib import Path

import pydicom

from tests.peers.program import HOST, Peer, find, free_ports


class _Listener(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True


class Storescp(Peer):
    """A receiver at `host` and `port`. It keeps every instance as a new file, so one that was sent twice shows twice.

    storescp itself would listen on every address. So we listen on loopback and hand it each connection, as inetd does.
    `flags` are added to its command line, such as "--refuse" or "--abort-during".
    """

    host = HOST
    title = "STORESCP"

    def __init__(self, folder, *flags):
        self._program = find("storescp", "dcmtk")
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.flags = flags
        (self.port,) = free_ports(1)
        self._listener = None
        self._processes = []

    def start(self):
        if not self._listener:
            self._listener = _Listener((HOST, self.port), self._receive)
            threading.Thread(target=self._listener.serve_forever, args=[0.02], daemon=True).start()

    def _receive(self, connection, *_):
        flags = "--inetd", "--disable-host-lookup", "--accept-all", "--unique-filenames", "--aetitle", self.title
        process = subprocess.Popen([self._program, *flags, *self.flags], cwd=self.folder, stdin=connection)
        self._processes.append(process)
        process.wait()

    def stop(self):
        if self._listener:
            self._listener.shutdown()
            self._listener.server_close()
            self._listener = None
        while self._processes:
            self._processes.pop().kill()

    def files(self):
        return sorted(self.folder.iterdir())

    def datasets(self):
        """Return every instance that was received. Call it once the sender has its answer, and the files are whole."""
        return [pydicom.dcmread(path) for path in self.files()]
