"""Messages between the engine and a decoder's process: JSON and bare pixels, never a pickle."""

import json
import socket
from collections.abc import Callable
from typing import Any

MAX_MESSAGE = 1 << 24


def send(channel: socket.socket, message: object) -> None:
    text = json.dumps(message).encode()
    channel.sendall(len(text).to_bytes(4) + text)


def receive(channel: socket.socket, waiting: Callable[[], None] = lambda: None) -> Any:
    receive_into(channel, memoryview(length := bytearray(4)), waiting)
    receive_into(channel, memoryview(text := bytearray(min(int.from_bytes(length), MAX_MESSAGE))), waiting)
    return json.loads(text)


def receive_into(channel: socket.socket, target: memoryview, waiting: Callable[[], None]) -> None:
    """`waiting` is called whenever the socket's own timeout passes, and may raise."""
    while target:
        try:
            if not (count := channel.recv_into(target)):
                raise EOFError
            target = target[count:]
        except TimeoutError:
            waiting()
