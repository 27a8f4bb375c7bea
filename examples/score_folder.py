"""Embedding the engine: python examples/score_folder.py model.catt SLIDES/ OUT/"""

import sys

from cattctl import Engine, slides_in

model, slides, output = sys.argv[1:]

with Engine(model) as engine:
    for result in engine.infer_many(slides_in(slides, recursive=True), output=output):
        if result.status == "ok":
            print(f"{result.slide}: {result.prediction}")
        else:
            print(f"{result.slide} needs a look: {', '.join(reason.code for reason in result.reasons)}")
