"""The options that say how a label table is laid out."""

from functools import partial

import click

from cattctl.cli import options

_column = partial(click.option, metavar="COLUMN")

table_options = options.together(
    _column("--id-column", help="The table's column of file names.  [default: slide_id, or file for images]"),
    _column("--label-column", help="The table's column of classes, or of a regression's values.  [default: label]"),
    _column("--patient-column", help="The table's column of patients.  [default: patient_id, MRN or the like]"),
    _column("--site-column", help="The table's column of hospitals.  [default: site]"),
    click.option(
        "--slide-table",
        type=options.FILE,
        help="A table of each patient's slides, for when LABELS has one row for each patient.",
    ),
)

survival_options = options.together(
    _column("--time-column", help="For survival: the column of times to the event or to censoring.  [default: time]"),
    _column("--event-column", help="For survival: the column that says who had the event.  [default: event]"),
    click.option(
        "--event-value",
        metavar="A,B",
        help="For survival: the values that mean the event. All others are censored.  [default: 1, yes, dead...]",
    ),
    click.option(
        "--clinical",
        metavar="A,B",
        multiple=True,
        callback=lambda _context, _option, lists: ",".join(lists) or None,
        help="For survival: columns such as stage, whose C-index the report gives alone and with the model.",
    ),
)
