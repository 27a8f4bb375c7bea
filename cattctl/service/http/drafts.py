"""From what a client asks for to a job that is not yet stored."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from fastapi import HTTPException

from cattctl import Engine, Panel, Stores, UsageError, accession_of, check_region, is_url
from cattctl.service.http.roots import locate, locate_in_store
from cattctl.service.http.schemas import ByPath, ByUpload, Submission
from cattctl.service.job import Job, new_id
from cattctl.service.slides import name_of
from cattctl.service.state import RESULTS


class Drafts:
    """Checks a submission's models, region and slide. One that cannot be met raises `HTTPException`."""

    def __init__(self, engines: Mapping[str, Engine], roots: Sequence[Path], stores: Stores) -> None:
        self._engines = engines
        self._roots = roots
        self._stores = stores

    def job_for(self, asked: ByPath) -> Job:
        """Check a request and find its slide. Return its job, which has no digest and is not stored."""
        if is_url(asked.path):
            slide = locate_in_store(asked.path, self._stores)
            return replace(self.bare_job(asked, name_of(Path(slide.name), is_folder=True)), url=slide.url)
        path, stamp, version = locate(asked.path, self._roots)
        job = self.bare_job(asked, name_of(Path(asked.path), path.is_dir()))
        return replace(job, path=path, stamp=stamp, version=version, accession=job.accession or accession_of(path))

    def bare_job(self, asked: ByPath | ByUpload, name: str) -> Job:
        """Make a job for the slide of this name. It still lacks its path and its digest."""
        model = self._first_model(asked)
        if asked.roi is not None:
            self._require_region(asked.region, asked.models or [model])
        job_id = new_id()
        return Job(
            id=job_id,
            model=model,
            path=Path(),
            folder=RESULTS / job_id / name,
            digest="",
            slide_mpp=asked.slide_mpp,
            roi=asked.region,
            external_id=asked.external_id,
            accession=asked.accession,
            priority=asked.priority or "routine",
        )

    def _first_model(self, asked: Submission) -> str:
        """Return the submission's model, or the first of them. Refuse a choice that cannot be met."""
        if asked.models:
            self._require_panel(asked.models, asked.model)
            return asked.models[0]
        model = asked.model
        if model is None and len(self._engines) == 1:
            (model,) = self._engines
        if model is None or model not in self._engines:
            raise HTTPException(422, f"Set model to one of: {', '.join(self._engines)}.")
        return model

    def _require_panel(self, models: list[str], model: str | None) -> None:
        if model is not None:
            raise HTTPException(422, "Set model or models, not both.")
        if len(set(models)) < len(models) or not set(models) <= self._engines.keys():
            raise HTTPException(422, f"Set models to some of these, each once: {', '.join(self._engines)}.")
        try:
            Panel({name: self._engines[name] for name in models}).close()
        except UsageError as error:
            raise HTTPException(422, str(error)) from None

    def _require_region(self, roi: object, models: list[str]) -> None:
        if any(self._engines[model].kind != "slide" for model in models):
            raise HTTPException(422, "A region applies to slides, and this bundle scores images or features.")
        try:
            check_region(roi)
        except UsageError as error:
            raise HTTPException(422, str(error)) from None
