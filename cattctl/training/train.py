"""`cattctl.train`: from a table of labels to a run."""

import threading
from typing import Any

from cattctl.aliases import PathLike, Progress
from cattctl.runs import Run
from cattctl.training.bags.checks import check_bag_options
from cattctl.training.device import choose_device, own_torch_state
from cattctl.training.images.checks import check_image_options
from cattctl.training.images.run import train_on_images
from cattctl.training.monitor import Monitor
from cattctl.training.options import Options
from cattctl.training.slides import train_on_bags


def train(
    labels: PathLike,
    *,
    output: PathLike,
    slides: PathLike | None = None,
    features: PathLike | None = None,
    images: PathLike | None = None,
    progress: Progress | None = None,
    cancel: threading.Event | None = None,
    **keywords: Any,
) -> Run:
    """Cross-validate a model, fit the final one, and write the run folder.

    Give one of `slides`, `features` and `images`. If the work is interrupted, the same call resumes it.

    Args:
        labels: The table. It has `slide_id` and `label` or, for images, `file` and a 0/1 column for each label.
            With `task="regression"`, the label is a number. With `task="survival"`, it has `time` and `event`.
        output: The run folder.
        slides: A folder of slides.
        features: A folder with a feature file for each slide, or one .npz file.
        images: A folder of images, for a multi-label model.
        progress: Called with a step's name, how much of it is done, and its total.
        cancel: Set it from any thread to stop the work.
        **keywords: Any other flag of `cattctl train`, with the same default: `--tile-size 256` is `tile_size=256`,
            `--fine-tune` is `fine_tune=True`, and `--no-sample` is `sample=False`. `classes` and `splits` take lists.
            The usual ones are `task`, `unit`, `arch`, `extractor`, `folds`, `epochs`, `members`, `seed` and
            `overwrite`.

    Returns:
        The run. A row whose file is missing or unreadable stops nothing, and is listed in its `left_out`.

    Raises:
        CattctlError: An option, the table or the data cannot be used, or `output` holds another run.
        Cancelled: `cancel` was set.

    Example:
        run = cattctl.train("labels.csv", slides="slides/", output="run/", arch="abmil")
        print(run.metrics["auc"]["mean"], run.warnings)
    """
    options = Options.from_keywords(
        labels=labels, output=output, slides=slides, features=features, images=images, **keywords
    )
    if options.images:
        check_image_options(options)
    else:
        check_bag_options(options)

    train_model = train_on_images if options.images else train_on_bags
    device = choose_device(options.device)
    with own_torch_state(options.threads, device):
        return train_model(options, device, Monitor(progress, cancel))
