"""The result as a TID 1500 structured report: a group for the slide, then one for each top tile.

The viewer Slim asks more than the standard does: a specimen as the subject, and a region and a finding in each group.
"""

import numpy as np
from highdicom import sr
from pydicom.sr.codedict import codes

from cattctl.engine.head import Score
from cattctl.engine.outputs.dicom.codes import OWN_SCHEME, Code, as_line, as_text
from cattctl.engine.outputs.dicom.evidence_map import evidence_term
from cattctl.engine.outputs.dicom.series import Series, text_of
from cattctl.engine.outputs.dicom.stamp import Stamp, region_notice, uid_of
from cattctl.engine.outputs.drawing import NOTICE, early_stop_notice
from cattctl.engine.outputs.wording import time_text, word_numbers
from cattctl.engine.tiling.positions import TilePositions
from cattctl.results import Result
from cattctl.version import VERSION

STATUS_MEANINGS = {"ok": "Scored", "review": "Needs review: a person should look"}
NOT_STATED = "Not stated"
UNIT_SQUARE = np.array([(0, 0), (1, 0), (1, 1), (0, 1), (0, 0)])
SERIES_NUMBER = 9001


def structured_report(
    series: Series, stamp: Stamp, positions: TilePositions, score: Score, result: Result, class_codes: dict[str, Code]
) -> sr.Comprehensive3DSR:
    """Return the report of a scored slide."""
    slide = _slide_group(series, stamp, score, result, class_codes)
    # The group stays a TID 1501, which may be extended, so that a program can tell it from the tiles' TID 1410.
    slide[0].ContentSequence.append(_tissue_region(series, stamp, positions))
    tiles = [_tile_group(series, stamp, score, result, rank) for rank in range(1, len(result.top_tiles) + 1)]
    content = sr.MeasurementReport(
        _context(series, result),
        procedure_reported=_procedure(result),
        imaging_measurements=[slide, *tiles],
        referenced_images=series.levels,
    )
    return sr.Comprehensive3DSR(series.levels, content, is_complete=True, **stamp.arguments("report", SERIES_NUMBER))


def _procedure(result: Result) -> sr.CodedConcept:
    if result.value is not None:
        return _own_term("regression", "Estimation of a value from a whole-slide image")
    if result.risk is not None:
        return _own_term("survival", "Prediction of survival from a whole-slide image")
    return _own_term("classification", "Classification of a whole-slide image")


def _context(series: Series, result: Result) -> sr.ObservationContext:
    """Say which model made the report, and of which specimen."""
    model = result.model
    device = sr.DeviceObserverIdentifyingAttributes(uid_of(model.sha256), "cattctl", model_name=as_text(model.name))
    return sr.ObservationContext(None, sr.ObserverContext(codes.DCM.Device, device), _specimen(series))


def _specimen(series: Series) -> sr.SubjectContext:
    """Return the slide's specimen. If it states none or several, what lies on the glass counts as one."""
    base = series.base
    specimens = base.get("SpecimenDescriptionSequence") or []
    uid = specimens[0].get("SpecimenUID") if len(specimens) == 1 else None
    names = ", ".join(name for specimen in specimens if (name := text_of(specimen, "SpecimenIdentifier")))
    subject = sr.SubjectContextSpecimen(
        uid or uid_of(f"specimen in {base.FrameOfReferenceUID}"),
        as_text(names or NOT_STATED),
        as_text(text_of(base, "ContainerIdentifier") or NOT_STATED),
    )
    return sr.SubjectContext(codes.DCM.Specimen, subject)


def _slide_group(
    series: Series, stamp: Stamp, score: Score, result: Result, class_codes: dict[str, Code]
) -> sr.MeasurementsAndQualitativeEvaluations:
    concepts = {name: sr.CodedConcept(*code) for name, code in class_codes.items()}
    probabilities = [
        sr.Measurement(concepts[name], probability, codes.UCUM.NoUnits, derivation=codes.DCM.Probability)
        for name, probability in score.probabilities.items()
    ]
    group = sr.MeasurementsAndQualitativeEvaluations(
        sr.TrackingIdentifier(stamp.uid("slide"), as_text(result.slide)),
        finding_type=_slide_finding(result),
        algorithm_id=_algorithm(result, [f"sha256={result.model.sha256}", f"precision={result.runtime.precision}"]),
        measurements=probabilities + _numbers(result),
        qualitative_evaluations=_coded_answers(result, concepts),
        source_images=[sr.SourceImageForMeasurementGroup.from_source_image(series.base)],
    )
    group[0].ContentSequence.extend(_remarks(series, score, result))
    return group


def _slide_finding(result: Result) -> sr.CodedConcept:
    """Return what a viewer lists the result as. It is no diagnosis, so it names no class."""
    scored = "a region only" if region_notice(result) else "the slide"
    needs_review = ": NEEDS REVIEW" if result.status == "review" else ""
    return _own_term(f"slide_{result.status}", f"Model's result for {scored}{needs_review}")


def _algorithm(result: Result, settings: list[str] | None = None) -> sr.AlgorithmIdentification:
    return sr.AlgorithmIdentification(as_text(result.model.name), f"cattctl {VERSION}", settings)


def _tissue_region(series: Series, stamp: Stamp, positions: TilePositions) -> sr.ImageRegion3D:
    """Return the rectangle around the scored tiles.

    Slim hides a region whose points equal another's, which would be a second model's result for the same slide. So the
    first edge has one more point, at a place that is this result's own.
    """
    corner = positions.coords.min(0)
    size = positions.coords.max(0) + positions.span - corner
    square = np.insert(UNIT_SQUARE.astype(float), 1, (stamp.fraction(), 0), axis=0)
    return sr.ImageRegion3D("POLYGON", series.millimetres(square * size + corner), series.base.FrameOfReferenceUID)


def _numbers(result: Result) -> list[sr.Measurement]:
    """Return a value with its interval, or a risk with its curve. The model does not know their units."""
    numbers = []
    if result.value is not None:
        numbers.append((_own_term("value", "Predicted value"), result.value))
    if interval := result.interval:
        numbers += [
            (_own_term("interval_low", "Lower end of the prediction interval"), interval.low),
            (_own_term("interval_high", "Upper end of the prediction interval"), interval.high),
            (_own_term("coverage", "Coverage of the prediction interval"), interval.coverage),
        ]
    if result.risk is not None:
        numbers.append((_own_term("risk", "Log hazard ratio to the median training patient"), result.risk))
    if curve := result.survival:
        for time, probability in zip(map(time_text, curve.times), curve.probabilities, strict=True):
            numbers.append((_own_term(f"no_event_{time}", f"Probability of no event by time {time}"), probability))
    return [sr.Measurement(term, number, codes.UCUM.NoUnits) for term, number in numbers]


def _coded_answers(result: Result, classes: dict[str, sr.CodedConcept]) -> list[sr.QualitativeEvaluation]:
    """Return the status, each reason and the prediction, as codes for a program to read."""
    answers = [(_own_term("status", "Status"), _own_term(result.status, STATUS_MEANINGS[result.status]))]
    for reason in result.reasons:
        term = _own_term(reason.code, reason.code.replace("_", " "))
        answers.append((_own_term("reason", "Reason for review"), term))
    if group := result.risk_group:
        answers.append((_own_term("risk_group", "Risk group"), _own_term(f"risk_{group}", f"{group} risk")))
    elif isinstance(result.prediction, str):
        answers.append((_own_term("prediction", "Predicted class"), classes[result.prediction]))
    return [sr.QualitativeEvaluation(name, value) for name, value in answers]


def _remarks(series: Series, score: Score, result: Result) -> list[sr.TextContentItem]:
    """Return the lines of text for a person to read."""
    remarks = [
        *((_own_term("advice", "Why a person should look"), reason.message) for reason in result.reasons),
        *_answer_in_words(score, result),
        (_own_term("external_id", "Caller's identifier"), result.external_id),
        (_own_term("region_only", "Only a region of the slide was scored"), region_notice(result)),
        (_own_term("stopped_early", "Not all of the slide was looked at"), early_stop_notice(result)),
        (codes.DCM.Comment, series.caveat),
        (codes.DCM.Comment, NOTICE),
    ]
    return [sr.TextContentItem(name, as_text(words), "CONTAINS") for name, words in remarks if words]


def _answer_in_words(score: Score, result: Result) -> list[tuple[sr.CodedConcept, str | None]]:
    if wording := word_numbers(result):
        return [
            (_own_term("answer", "The model's prediction"), ", ".join(wording)),
            (_own_term("target", "Column of the training table, whose unit applies"), result.target),
        ]
    prediction = score.predicted_class
    return [
        (_own_term("class_name", "Predicted class, as the model names it"), prediction),
        (_own_term("threshold", "Threshold of the predicted class"), f"{score.thresholds[prediction]:.4g}"),
    ]


def _tile_group(
    series: Series, stamp: Stamp, score: Score, result: Result, rank: int
) -> sr.PlanarROIMeasurementsAndQualitativeEvaluations:
    tile = result.top_tiles[rank - 1]
    outline = series.millimetres(UNIT_SQUARE * tile.size + (tile.x, tile.y))
    return sr.PlanarROIMeasurementsAndQualitativeEvaluations(
        sr.TrackingIdentifier(stamp.uid(f"tile {rank}"), f"Top tile {rank}"),
        referenced_region=sr.ImageRegion3D("POLYGON", outline, series.base.FrameOfReferenceUID),
        finding_type=_own_term("top_tile", "Tile that speaks most for the model's result"),
        algorithm_id=_algorithm(result),  # Without it, Slim says that a person drew the region.
        measurements=[sr.Measurement(evidence_term(score), tile.score, codes.UCUM.NoUnits)],
    )


def _own_term(value: str, meaning: str) -> sr.CodedConcept:
    return sr.CodedConcept(value, OWN_SCHEME, as_line(meaning))
