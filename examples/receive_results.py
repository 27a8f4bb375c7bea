"""The other end of --callback, on loopback: python examples/receive_results.py PORT INBOX/"""

import json
import sys
import uuid
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

port, inbox = int(sys.argv[1]), Path(sys.argv[2])


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        job = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        # A job may come twice, so it is stored under its id. Answer only once it is stored.
        (inbox / f"{uuid.UUID(job['id']).hex}.json").write_text(json.dumps(job))
        print(job["result"]["slide"], job["result"]["status"], job["result"]["prediction"], flush=True)
        self.send_response(204)
        self.end_headers()


inbox.mkdir(parents=True, exist_ok=True)
with HTTPServer(("127.0.0.1", port), Receiver) as server:
    print(f"Use --callback http://127.0.0.1:{server.server_port}/", flush=True)
    server.serve_forever()
