"""The scripts that go inside a page, and the hashes by which its policy lets only those run."""

import base64
import hashlib
from importlib.resources import files


def script_of(*names: str) -> str:
    """Return these files of this package as one script."""
    return "".join((files(__package__) / name).read_text("utf-8") for name in names)


def policy_hash(script: str) -> str:
    """Return what a content security policy calls the script."""
    return "sha256-" + base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
