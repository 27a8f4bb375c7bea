"""Check the installed wheel: it scores a slide on the C core, with the libjpeg-turbo that is inside it.

Run it with the Python of the environment that holds the wheel. It needs no other package.
"""

import json
import math
import sys
from importlib import metadata
from pathlib import Path

from cattctl import Engine

STORED = Path(__file__).resolve().parents[2] / "tests/stored"


def main():
    with Engine(STORED / "bundle-5/slide.catt", backend="cpu", precision="fp32") as engine:
        result = engine.infer(STORED / "inputs/slide.svs")
    if result.runtime.reader != "native":
        sys.exit("The wheel has no C core that loads.")

    expected = json.loads((STORED / "bundle-5/slide.json").read_text())["probabilities"]
    if not all(math.isclose(result.probabilities[name], expected[name], abs_tol=1e-4) for name in expected):
        sys.exit(f"The wheel gives {result.probabilities}, not {expected}.")

    own = [file.locate().resolve() for file in metadata.files("cattctl") if file.name.startswith("libjpeg")]
    loaded = Path("/proc/self/maps").read_text()
    if not any(str(library) in loaded for library in own):
        sys.exit("The C core uses the system's libjpeg. Repair the wheel with auditwheel.")


if __name__ == "__main__":
    main()
