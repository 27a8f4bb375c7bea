"""A client of `cattctl serve`, with no dependencies: python examples/submit_slide.py URL SLIDE OUT/

It sends the token in CATTCTL_TOKEN. For one that the server made: export CATTCTL_TOKEN=$(cat cattctl-state/token)
"""

import json
import os
import sys
import time
import uuid
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import quote
from urllib.request import Request, urlopen

url, slide, output = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
headers = {"Authorization": f"Bearer {os.environ.get('CATTCTL_TOKEN')}", "Idempotency-Key": uuid.uuid4().hex}


def ask(route, body=None):
    """With the same key, asking again never makes a second job."""
    for _ in range(60):
        try:
            with urlopen(Request(url + route, body, headers), timeout=600) as response:
                return response.read()
        except HTTPError as error:
            if error.code not in (429, 503):
                sys.exit(json.load(error)["detail"])
        except OSError:  # the server may be restarting
            pass
        time.sleep(5)
    sys.exit("The server is down, or stays full.")


job = json.loads(ask(f"/v1/uploads?name={quote(slide.name)}", slide.read_bytes()))
while not job["finished"]:
    time.sleep(0.5)
    job = json.loads(ask(f"/v1/jobs/{job['id']}"))

for name in job["files"]:
    (output / name).parent.mkdir(parents=True, exist_ok=True)
    (output / name).write_bytes(ask(f"/v1/jobs/{job['id']}/files/{quote(name)}"))
result = job["result"] or sys.exit("The job was cancelled.")
print(result["status"], result["prediction"], *(reason["message"] for reason in result["reasons"]))
