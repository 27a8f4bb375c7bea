"""The engine's side of the processes that decode its slides, feature files, images and videos."""

import math
import os
import signal
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cattctl.aliases import CheckCancelled, Icc, Pixels, Points
from cattctl.engine.slides.isolation.channel import receive, receive_into, send
from cattctl.engine.slides.slide import Box, Fill, Level, Slide
from cattctl.errors import Cancelled, CattctlError, DecoderFailed, Rejected
from cattctl.limits import MAX_BAG_NUMBERS

# The other process is given our `sys.path`, so it imports from wherever this program does.
WORKER = "import sys; sys.path[:] = sys.argv[1:]; from cattctl.engine.slides.isolation.worker import main; main()"
# A decoder works only on the threads that the engine asks from. NumPy would start one more for each of the cores.
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
TIME_LIMIT = 120.0  # seconds for one request
PATIENCE = 0.1  # seconds between checks for a cancel

Arrays = dict[str, NDArray[Any]]


class Decoder:
    """One process. Any thread may ask it, each through a channel of its own."""

    def __init__(self, time_limit: float) -> None:
        self._time_limit = time_limit
        self._idle_channels = deque[socket.socket]()
        self.failure: CattctlError | None = None
        self._control, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", WORKER, *sys.path],
                env=ONE_THREAD | dict(os.environ),
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                start_new_session=True,  # so that Ctrl-C reaches the engine alone
            )

    def ask(self, request: list[Any], check_cancelled: CheckCancelled, into: NDArray[Any] | None = None) -> Any:
        """Return the process's answer. An answer that is an array is written to `into`."""
        try:
            reply = self._exchange(request, check_cancelled, into)
        except (Cancelled, DecoderFailed, EOFError, ConnectionError, ValueError) as error:
            self.process.kill()
            # The first failure is kept, since other threads see only the end of the process that it stopped.
            if self.failure is None:
                self.failure = error if isinstance(error, CattctlError) else self._crash()
            raise _copy_of(self.failure) from None
        except BaseException:  # such as Ctrl-C. The process may be busy with the request for any length of time
            if self.failure is None:
                self.failure = DecoderFailed("The slide's decoder was interrupted")
            self.process.kill()
            raise
        if "answer" in reply:
            return reply["answer"]
        if "rejected" in reply:
            raise Rejected(*reply["rejected"])
        if "system" in reply:
            raise OSError(reply["system"])
        raise RuntimeError(reply["internal"])

    def close(self) -> None:
        """End the process, and close its channels."""
        self.process.kill()
        with suppress(subprocess.TimeoutExpired):  # nothing ends a read from a dead network share
            self.process.wait(1)
        for channel in (self._control, *self._idle_channels):
            channel.close()

    def _exchange(self, request: list[Any], check_cancelled: CheckCancelled, into: NDArray[Any] | None) -> Any:
        deadline = time.monotonic() + self._time_limit

        def waiting() -> None:
            check_cancelled()
            if time.monotonic() > deadline:
                raise DecoderFailed(f"The slide's decoder gave no answer for {self._time_limit:g} s, and was stopped")

        if self.failure:
            raise _copy_of(self.failure)
        channel = self._take_channel()
        try:
            send(channel, request, waiting)
            reply = receive(channel, waiting)
            if "answer" in reply and into is not None:
                receive_into(channel, into.data.cast("B"), waiting)
        except BaseException:
            channel.close()  # the rest of this reply would be taken for the start of the next
            raise
        self._idle_channels.append(channel)
        return reply

    def _take_channel(self) -> socket.socket:
        try:
            channel = self._idle_channels.pop()
        except IndexError:
            channel, theirs = socket.socketpair()
            with theirs:
                socket.send_fds(self._control, [b"+"], [theirs.fileno()])
        channel.settimeout(PATIENCE)
        return channel

    def _crash(self) -> DecoderFailed:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        status = self.process.returncode or 0
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return DecoderFailed(f"The slide's decoder crashed ({how})")


class Decoders:
    """A pool of processes. Each open input has one to itself, and one that has not failed is kept for the next."""

    def __init__(self, time_limit: float) -> None:
        self._time_limit = time_limit
        self._idle = deque[Decoder]()

    def open(self, path: Path, check_cancelled: CheckCancelled) -> Slide:
        """Open a slide in a process, which is free again once the slide is closed."""
        decoder = self._take()
        try:
            return _IsolatedSlide(decoder, path, check_cancelled, self._give_back)
        except BaseException:
            self._give_back(decoder)
            raise

    def run(
        self, function: Callable[..., tuple[Any, Arrays]], arguments: Sequence[Any], check_cancelled: CheckCancelled
    ) -> tuple[Any, Arrays]:
        """Call a module's function in a process, and return the facts and the named arrays that it returns.

        The arguments and the facts travel as JSON. `Rejected` is raised here as it was there.
        """
        decoder = self._take()
        try:
            request = ["run", f"{function.__module__}:{function.__name__}", arguments]
            return _with_arrays(decoder, decoder.ask(request, check_cancelled), check_cancelled)
        finally:
            self._give_back(decoder)

    def stream(
        self,
        function: Callable[..., Generator[tuple[Any, Arrays]]],
        arguments: Sequence[Any],
        check_cancelled: CheckCancelled,
    ) -> Generator[tuple[Any, Arrays]]:
        """Do as `run` does for a generator, and yield all that it yields. The process is free again once this ends."""
        decoder = self._take()
        try:
            decoder.ask(["start", f"{function.__module__}:{function.__name__}", arguments], check_cancelled)
            while answer := decoder.ask(["advance"], check_cancelled):
                yield _with_arrays(decoder, answer, check_cancelled)
        finally:
            with suppress(CattctlError):
                decoder.ask(["stop"], check_cancelled)
            self._give_back(decoder)

    def close(self) -> None:
        """End the processes that are idle."""
        while self._idle:
            self._idle.pop().close()

    def _take(self) -> Decoder:
        """Return an idle process that is still running, or else a new one."""
        while True:
            try:
                decoder = self._idle.pop()
            except IndexError:
                return Decoder(self._time_limit)
            if decoder.process.poll() is None:
                return decoder
            decoder.close()

    def _give_back(self, decoder: Decoder) -> None:
        if decoder.failure:
            decoder.close()
        else:
            self._idle.append(decoder)


class _IsolatedSlide(Slide):
    """A slide that is open in a decoder's process."""

    def __init__(
        self, decoder: Decoder, path: Path, check_cancelled: CheckCancelled, give_back: Callable[[Decoder], None]
    ) -> None:
        self._decoder = decoder
        self._check_cancelled = check_cancelled
        self._give_back = give_back
        facts = decoder.ask(["open", str(path.absolute())], check_cancelled)
        self.reader = facts["reader"]
        self.levels = [Level(*level) for level in facts["levels"]]
        self.bounds = Box(*facts["bounds"])
        self.lost_area = facts["lost_area"]
        self.stated_mpp = tuple(facts["stated_mpp"]) if facts["stated_mpp"] else None
        self.magnification = facts["magnification"]
        self.band = facts["band"]

    def filler(self, level: int, span: int, at_once: int = 1) -> Fill:
        return self.tile_filler(level, span, at_once, "ignore")

    def tile_filler(self, level: int, span: int, at_once: int, icc: Icc) -> Fill:
        settings = [level, span, at_once, icc]

        def fill(origins: Points, batch: Pixels) -> None:
            request = ["fill", settings, origins.tolist(), batch.shape[1]]
            self._decoder.ask(request, self._check_cancelled, batch)

        return fill

    def close(self) -> None:
        try:
            with suppress(CattctlError):
                self._decoder.ask(["close"], self._check_cancelled)
        finally:
            self._give_back(self._decoder)


def _with_arrays(decoder: Decoder, answer: Any, check_cancelled: CheckCancelled) -> tuple[Any, Arrays]:
    """Return an answer's facts, and fetch the arrays that it describes."""
    arrays = {name: _make_room(dtype, shape) for name, (dtype, shape) in answer["arrays"].items()}
    for name, array in arrays.items():
        if array.size:
            decoder.ask(["fetch", name], check_cancelled, array)
    return answer["facts"], arrays


def _copy_of(failure: CattctlError) -> CattctlError:
    """Make a new exception for each thread to raise, so that they share no traceback."""
    return type(failure)(*failure.args)


def _make_room(dtype: str, shape: list[int]) -> NDArray[Any]:
    """Make an array as a process describes it. A file may have led the process astray, so it is not simply believed."""
    if np.dtype(dtype).kind not in "biuf" or math.prod(shape) > MAX_BAG_NUMBERS:
        raise DecoderFailed(f"The slide's decoder offered an impossible array: {dtype} of shape {shape}")
    return np.empty(shape, dtype)
