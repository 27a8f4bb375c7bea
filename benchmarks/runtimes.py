"""Whether the error that the engine goes by holds in each CPU backend and precision, on slides that it has not seen.

    python -m benchmarks.runtimes MODEL.catt SLIDES/

The model must have two classes and a softmax. Shifts are in log-odds. `allowed` is the shift that the engine counts on.
"""

import argparse
import json
from contextlib import closing
from pathlib import Path

import numpy as np

import cattctl
from cattctl.engine.backends.selection import Options, select
from cattctl.engine.bundle.archive import Bundle
from cattctl.engine.bundle.margins import shift_of
from cattctl.odds import log_odds

RUNTIMES = [("cpu", "int8"), ("openvino", "int8"), ("openvino", "bf16")]


def odds(model, slides, backend, precision):
    with cattctl.Engine(model, backend=backend, precision=precision) as engine:
        results = engine.infer_many(cattctl.slides_in(slides), arrays=True)
        return np.array([log_odds(result.arrays.raw_probabilities[1]) for result in results])


def allowed_shift(model, backend, precision):
    with Bundle(model) as bundle, closing(select(bundle, Options(backend, precision=precision))) as selection:
        return shift_of(selection.encoder_graph(precision), bundle.manifest.decision)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("slides", type=Path)
    options = parser.parse_args()
    exact = odds(options.model, options.slides, "cpu", "fp32")
    for backend, precision in RUNTIMES:
        line = {"backend": backend, "precision": precision}
        try:
            allowed = allowed_shift(options.model, backend, precision)
        except cattctl.CattctlError as error:
            print(json.dumps(line | {"problem": str(error)}))
            continue
        shifts = np.abs(odds(options.model, options.slides, backend, precision) - exact)
        figures = {"slides": len(shifts), "largest": round(shifts.max(), 3), "allowed": round(allowed, 3)}
        print(json.dumps(line | figures | {"over": int((shifts > allowed).sum())}), flush=True)


if __name__ == "__main__":
    main()
