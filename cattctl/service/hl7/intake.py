"""From a message to jobs, and then to its acknowledgement."""

import logging
import sqlite3
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from fastapi import HTTPException

from cattctl import is_url
from cattctl.service.actions import Action, Actions
from cattctl.service.delivery import dispatch
from cattctl.service.hl7 import acks
from cattctl.service.hl7.message import read_header, read_segments
from cattctl.service.hl7.orders import Instruction, Order, in_order, read_orders
from cattctl.service.hl7.paths import our_path
from cattctl.service.hl7.refusals import Condition, Refusal
from cattctl.service.hl7.repeats import is_repeat, versions_in
from cattctl.service.hl7.settings import Dialect
from cattctl.service.http.schemas import ByPath
from cattctl.service.http.service import Service
from cattctl.service.http.tokens import HL7
from cattctl.service.job import NO_SLIDE, PRIORITIES, Job, Priority
from cattctl.service.logs import FloodLimit
from cattctl.service.slides import name_of
from cattctl.service.state import ACTIONS_LOG
from cattctl.service.store import Store

log = logging.getLogger(__name__)
refused = logging.getLogger(f"{__name__}.refused")
refused.addFilter(FloodLimit())

UNREADABLE_HEADER = b"MSH|^~\\&"  # stands in for one, so that anything can be answered
LONGEST_PATH = 4096  # characters
LONGEST_MISSING_NAME = 60  # characters, which always fit in a folder's name


class Intake:
    """Acts on all of a message's orders, or on none. Threads may share it."""

    def __init__(self, service: Service, store: Store, dialect: Dialect) -> None:
        self._service = service
        self._store = store
        self._dialect = dialect
        self._actions = Actions(service.settings.state / ACTIONS_LOG)
        self._deciding = threading.Lock()  # or an order that comes on two connections at once would be two jobs

    def answer(self, data: bytes, peer: str) -> list[bytes]:
        """Act on a message, and return its acknowledgements. By then, whatever it changed is on the disk."""
        try:
            segments = read_segments(data, self._dialect.charset)
            instructions = read_orders(segments, self._dialect, list(self._service.engines))
            note = self._cancel(instructions) if instructions[0].cancels else self._place(instructions)
        except Refusal as refusal:
            return self.refuse(data, refusal, peer)
        except Exception as error:
            return self.refuse(data, _our_fault(error), peer)
        log.info("HL7 from %s: %s", peer, note)
        return acks.accept(segments[0], note)

    def refuse(self, data: bytes, refusal: Refusal, peer: str) -> list[bytes]:
        """Log a refusal, and return its acknowledgements. `data` may be only the start of the message."""
        refused.warning("Refused HL7 from %s: %s", peer, refusal)
        try:
            header = read_header(data, self._dialect.charset)
        except Refusal:
            header = read_header(UNREADABLE_HEADER, self._dialect.charset)
        return acks.refuse(header, refusal)

    def _place(self, instructions: Sequence[Instruction]) -> str:
        """Queue the orders that are not repeats, and return a note of their jobs."""
        drafts = self._drafts(instructions)
        with self._deciding:
            earlier = {digest: self._store.latest(digest=digest) for digest in drafts}
            repeated = {digest: job for digest, job in earlier.items() if job and is_repeat(drafts[digest], job)}
            new = [draft for digest, draft in drafts.items() if digest not in repeated]
            if new:
                self._service.admissions.admit(new)
            for job in new:
                self._record("submitted", job)
            # For a repeat too, since a kill may have come just after its job was stored.
            corrected = [job for instruction in instructions for job in self._cancel_corrected(instruction)]
        for digest, job in repeated.items():
            self._hasten(job, drafts[digest].priority)
            self._service.dispatch.ledger.owe_again(job.id, dispatch.HL7)
        notes = [f"Queued job {job.id}." for job in new]
        notes += [f"This repeats the order of job {job.id}." for job in repeated.values()]
        notes += [f"Cancelled job {job.id}, which was for another patient." for job in corrected]
        return " ".join(notes)

    def _drafts(self, instructions: Sequence[Instruction]) -> dict[str, Job]:
        """Return the orders' jobs by their digests, each tied to the version that its slide has now."""
        drafts = []
        for place, instruction in enumerate(instructions, 1):
            try:
                drafts.append(self._draft(instruction))
            except Refusal as refusal:
                raise in_order(refusal, place, len(instructions)) from None
        versions = versions_in(self._service.settings.stores, {job.url for job in drafts if job.url})
        return {job.digest: replace(job, version=versions.get(job.url)) if job.url else job for job in drafts}

    def _cancel_corrected(self, instruction: Instruction) -> list[Job]:
        """Cancel the unfinished jobs that this order had before, under another patient, and return them."""
        own = self._store.latest(digest=instruction.digest)
        numbered = self._store.with_external_id(instruction.number)
        cancelled = []
        for job in takewhile(lambda job: own is not None and job.id != own.id, numbered):
            if job.order and not job.finished and instruction.corrects(Order.from_dict(job.order)):
                with suppress(HTTPException):  # It has ended just now.
                    cancelled.append(self._service.cancel(job.id))
                    self._record("cancelled", job)
        return cancelled

    def _hasten(self, job: Job, priority: Priority) -> None:
        """Raise a job's priority to that of its repeat. A late copy of the first order must not lower it again."""
        if PRIORITIES.index(priority) < PRIORITIES.index(job.priority):
            with suppress(HTTPException):  # It has ended.
                self._service.prioritise(job.id, priority)
                self._record("prioritised", job)

    def _record(self, action: Action, job: Job) -> None:
        self._actions.record(action, job.id, HL7, "mllp")

    def _draft(self, instruction: Instruction) -> Job:
        """Return an order's job, not yet stored. A missing slide has one too, so that a result says so."""
        path = our_path(instruction.order.slide, self._dialect.path_map, self._service.settings.roots)
        if len(path) > LONGEST_PATH:
            raise Refusal(Condition.DATA_TYPE_ERROR, f"The slide's path is over {LONGEST_PATH:,} characters.")
        if not self._service.settings.roots and not is_url(path):
            raise Refusal(Condition.UNKNOWN_KEY_IDENTIFIER, "Start the server with --root, to name the slides' folder.")
        asked = ByPath.model_validate(
            {
                "path": path,
                "model": instruction.model,
                "external_id": instruction.number,
                "accession": instruction.accession or None,
                "priority": instruction.priority,
            }
        )
        try:
            job = self._service.drafts.job_for(asked)
        except HTTPException as error:
            if error.status_code != 422 or is_url(path):
                raise Refusal(Condition.UNKNOWN_KEY_IDENTIFIER, error.detail) from None
            name = name_of(Path(path))[:LONGEST_MISSING_NAME]
            job = replace(self._service.drafts.bare_job(asked, name), stamp=NO_SLIDE)
        return replace(job, digest=instruction.digest, submitter=HL7, order=instruction.order.to_dict())

    def _cancel(self, instructions: Sequence[Instruction]) -> str:
        """Cancel the orders' jobs, and return a note of them."""
        jobs: dict[str, Job] = {}
        with self._deciding:
            for place, instruction in enumerate(instructions, 1):
                try:
                    jobs |= {job.id: job for job in self._cancellable(instruction)}
                except Refusal as refusal:
                    raise in_order(refusal, place, len(instructions)) from None
            for job in jobs.values():
                if not job.finished:
                    self._service.cancel(job.id)
                    self._record("cancelled", job)
        return " ".join(f"Cancelled job {job_id}." for job_id in jobs)

    def _cancellable(self, instruction: Instruction) -> list[Job]:
        """Return the jobs that a cancellation ends, or has ended before."""
        numbered = self._store.with_external_id(instruction.number)
        covered = [job for job in numbered if job.order and instruction.covers(Order.from_dict(job.order))]
        if not covered:
            cause = "This sender has no such order to cancel. Each id, test or slide that is given must be the order's."
            raise Refusal(Condition.UNKNOWN_KEY_IDENTIFIER, cause)
        newest = {job.digest: job for job in covered}
        jobs = [job for job in covered if not job.finished]
        jobs += [job for job in newest.values() if job.state == "cancelled"]
        if not jobs:
            raise _too_late()
        return jobs


def _too_late() -> Refusal:
    return Refusal(Condition.APPLICATION_RECORD_LOCKED, "The order already has its result, so it cannot be cancelled.")


def _our_fault(error: Exception) -> Refusal:
    """Return the refusal for a sound message that could not be acted on."""
    if isinstance(error, HTTPException):
        if error.status_code == 409:  # The job ended just now.
            return _too_late()
        cause = error.detail
    elif isinstance(error, OSError | sqlite3.Error):
        cause = "The state folder cannot be written."
    else:
        log.debug("An HL7 message failed.", exc_info=error)
        cause = f"The server failed ({type(error).__name__})."
    return Refusal(Condition.APPLICATION_INTERNAL_ERROR, f"{cause} Send the message again later.")
