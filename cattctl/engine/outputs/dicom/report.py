"""The result as a TID 1500 structured report: a group for the slide, then one for each top tile."""

import numpy as np
from highdicom import sr
from pydicom.sr.codedict import codes

from cattctl.engine.head import Score
from cattctl.engine.outputs.dicom.codes import OWN_SCHEME, Code, as_line, as_text
from cattctl.engine.outputs.dicom.evidence_map import evidence_term
from cattctl.engine.outputs.dicom.series import Series
from cattctl.engine.outputs.dicom.stamp import Stamp, uid_of
from cattctl.engine.outputs.drawing import NOTICE, early_stop_notice
from cattctl.engine.outputs.wording import time_text, word_numbers
from cattctl.results import Result, TopTile
from cattctl.version import VERSION

STATUS_MEANINGS = {"ok": "Scored", "review": "Needs review: a person should look"}
UNIT_SQUARE = np.array([(0, 0), (1, 0), (1, 1), (0, 1), (0, 0)])
SERIES_NUMBER = 9001


def structured_report(
    series: Series, stamp: Stamp, score: Score, result: Result, class_codes: dict[str, Code]
) -> sr.Comprehensive3DSR:
    """Return the report of a scored slide."""
    slide = _slide_group(series, stamp, score, result, class_codes)
    tiles = [_tile_group(series, stamp, score, tile, rank) for rank, tile in enumerate(result.top_tiles, 1)]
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


def _specimen(series: Series) -> sr.SubjectContext | None:
    specimens = series.base.get("SpecimenDescriptionSequence") or []
    if len(specimens) != 1:  # Of several on one glass, the score is no single one's.
        return None
    uid = specimens[0].get("SpecimenUID")
    if not uid:
        return None
    name = specimens[0].get("SpecimenIdentifier") or None
    container = series.base.get("ContainerIdentifier") or None
    return sr.SubjectContext(codes.DCM.Specimen, sr.SubjectContextSpecimen(uid, name, container))


def _slide_group(
    series: Series, stamp: Stamp, score: Score, result: Result, class_codes: dict[str, Code]
) -> sr.MeasurementsAndQualitativeEvaluations:
    concepts = {name: sr.CodedConcept(*code) for name, code in class_codes.items()}
    probabilities = [
        sr.Measurement(concepts[name], probability, codes.UCUM.NoUnits, derivation=codes.DCM.Probability)
        for name, probability in score.probabilities.items()
    ]
    settings = [f"sha256={result.model.sha256}", f"precision={result.runtime.precision}"]
    group = sr.MeasurementsAndQualitativeEvaluations(
        sr.TrackingIdentifier(stamp.uid("slide"), as_text(result.slide)),
        algorithm_id=sr.AlgorithmIdentification(as_text(result.model.name), f"cattctl {VERSION}", settings),
        measurements=probabilities + _numbers(result),
        qualitative_evaluations=_coded_answers(result, concepts),
        source_images=[sr.SourceImageForMeasurementGroup.from_source_image(series.base)],
    )
    group[0].ContentSequence.extend(_remarks(series, score, result))
    return group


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
    series: Series, stamp: Stamp, score: Score, tile: TopTile, rank: int
) -> sr.PlanarROIMeasurementsAndQualitativeEvaluations:
    outline = series.millimetres(UNIT_SQUARE * tile.size + (tile.x, tile.y))
    return sr.PlanarROIMeasurementsAndQualitativeEvaluations(
        sr.TrackingIdentifier(stamp.uid(f"tile {rank}"), f"Top tile {rank}"),
        referenced_region=sr.ImageRegion3D("POLYGON", outline, series.base.FrameOfReferenceUID),
        measurements=[sr.Measurement(evidence_term(score), tile.score, codes.UCUM.NoUnits)],
    )


def _own_term(value: str, meaning: str) -> sr.CodedConcept:
    return sr.CodedConcept(value, OWN_SCHEME, as_line(meaning))
