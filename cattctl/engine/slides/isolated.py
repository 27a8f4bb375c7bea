"""Slides that another process decodes, so that a crash or a hang costs one slide."""

import signal
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from cattctl.engine.slides.base import Box, Fill, Icc, Level, Pixels, Points, Slide
from cattctl.engine.slides.channel import receive, receive_into, send
from cattctl.errors import Cancelled, CattctlError, DecoderFailed, Rejected

# It imports from wherever this program does.
WORKER = "import sys; sys.path[:] = sys.argv[1:]; from cattctl.engine.slides.worker import main; main()"
TIME_LIMIT = 120.0
PATIENCE = 0.1  # seconds between checks for a cancel


class Decoder:
    """One process. Any thread may ask it, each through a channel of its own."""

    def __init__(self, time_limit: float) -> None:
        self._control, theirs = socket.socketpair()
        self._time_limit, self._idle = time_limit, deque[socket.socket]()
        self.failure: CattctlError | None = None
        with theirs:  # in a session of its own, so that Ctrl-C reaches the engine alone
            command, control = [sys.executable, "-P", "-c", WORKER, *sys.path], theirs.fileno()
            self.process = subprocess.Popen(command, stdin=control, stdout=subprocess.DEVNULL, start_new_session=True)

    def ask(self, request: list[Any], checkpoint: Callable[[], None], into: Pixels | None = None) -> Any:
        deadline, channel = time.monotonic() + self._time_limit, None

        def waiting() -> None:
            checkpoint()
            if time.monotonic() > deadline:
                raise DecoderFailed(f"The slide's decoder gave no answer for {self._time_limit:g} s, and was stopped")

        try:
            channel = self._channel()
            send(channel, request)
            channel.settimeout(PATIENCE)
            if "answer" in (reply := receive(channel, waiting)) and into is not None:
                receive_into(channel, into.data.cast("B"), waiting)
        except (Cancelled, DecoderFailed, EOFError, ConnectionError, TimeoutError) as error:
            self.process.kill()
            # Other threads see only the end of the process that the first one stopped.
            self.failure = self.failure or (error if isinstance(error, CattctlError) else self._crash())
            raise type(self.failure)(*self.failure.args) from None
        finally:
            if channel:
                self._idle.append(channel)
        if "rejected" in reply:
            raise Rejected(*reply["rejected"])
        if "answer" not in reply:
            raise OSError(reply["system"]) if "system" in reply else RuntimeError(reply["internal"])
        return reply["answer"]

    def close(self) -> None:
        self.process.kill()
        with suppress(subprocess.TimeoutExpired):  # nothing ends a read from a dead network share
            self.process.wait(1)
        for channel in (self._control, *self._idle):
            channel.close()

    def _channel(self) -> socket.socket:
        try:
            channel = self._idle.pop()
        except IndexError:
            channel, theirs = socket.socketpair()
            with theirs:
                socket.send_fds(self._control, [b"+"], [theirs.fileno()])
        channel.settimeout(self._time_limit)
        return channel

    def _crash(self) -> DecoderFailed:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        status = self.process.returncode or 0
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return DecoderFailed(f"The slide's decoder crashed ({how})")


class Decoders:
    """Each open slide has a process to itself. One that did no wrong is kept for the next slide."""

    def __init__(self, time_limit: float) -> None:
        self._time_limit, self._idle = time_limit, deque[Decoder]()

    def open(self, path: Path, checkpoint: Callable[[], None]) -> Slide:
        decoder = self._take()
        try:
            return _IsolatedSlide(decoder, path, checkpoint, self._give_back)
        except BaseException:
            self._give_back(decoder)
            raise

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _take(self) -> Decoder:
        with suppress(IndexError):
            while (decoder := self._idle.pop()).process.poll() is not None:
                decoder.close()
            return decoder
        return Decoder(self._time_limit)

    def _give_back(self, decoder: Decoder) -> None:
        if decoder.failure:
            decoder.close()
        else:
            self._idle.append(decoder)


class _IsolatedSlide(Slide):
    def __init__(
        self, decoder: Decoder, path: Path, checkpoint: Callable[[], None], give_back: Callable[[Decoder], None]
    ) -> None:
        self._decoder, self._checkpoint, self._give_back = decoder, checkpoint, give_back
        facts = decoder.ask(["open", str(path.absolute())], checkpoint)
        self.reader, levels, bounds, mpp, self.magnification, self.band = facts
        self.levels, self.bounds, self.stated_mpp = [Level(*x) for x in levels], Box(*bounds), mpp and tuple(mpp)

    def filler(self, level: int, span: int, at_once: int = 1) -> Fill:
        return self.tile_filler(level, span, at_once, "ignore")

    def tile_filler(self, level: int, span: int, at_once: int, icc: Icc) -> Fill:
        def fill(origins: Points, batch: Pixels) -> None:
            request = ["fill", [level, span, at_once, icc], origins.tolist(), batch.shape[1]]
            self._decoder.ask(request, self._checkpoint, batch)

        return fill

    def close(self) -> None:
        try:
            with suppress(CattctlError):
                self._decoder.ask(["close"], self._checkpoint)
        finally:
            self._give_back(self._decoder)
