"""A laboratory's system, made of python3-hl7's parser, MLLP server and client. Debian's own Python runs it.

laboratory_program.py listen PORT   adds each message to results.jsonl, and acknowledges it as answer.txt says
laboratory_program.py send PORT     sends each message of the JSON list on standard input, and prints the answers
"""

import asyncio
import json
import sys
from contextlib import suppress
from pathlib import Path

import hl7
import hl7.client
import hl7.mllp

HOST = "127.0.0.1"


def described(message):
    """Return each segment as its name, and then the unescaped components of each field."""

    def components(field):
        first = field[0] if field else ""
        return [message.unescape(str(part)) for part in ([first] if isinstance(first, str) else first)]

    segments = []
    for segment in message:
        name = str(segment[0])
        fields = [["|"], ["^~\\&"], *map(components, segment[3:])] if name == "MSH" else map(components, segment[1:])
        segments.append([name, *fields])
    return {"text": str(message), "segments": segments}


async def receive(reader, writer):
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            message = await reader.readmessage()
            answer = Path("answer.txt").read_text()
            with Path("results.jsonl").open("a") as file:
                file.write(json.dumps(described(message) | {"answer": answer}) + "\n")
            if answer == "hang up":
                break
            ack = message.create_ack("AA" if answer == "other id" else answer)
            if answer == "other id":
                ack["MSA.F2"] = "other"
            writer.writemessage(ack)
            await writer.drain()
    writer.close()


async def listen(port):
    async with await hl7.mllp.start_hl7_server(receive, HOST, port, encoding="utf-8") as server:
        await server.serve_forever()


def send(port):
    with hl7.client.MLLPClient(HOST, port) as client:
        client.socket.settimeout(60)
        for text in json.load(sys.stdin):
            answer = client.send_message(text)
            if not answer:
                sys.exit("The connection was closed with no answer.")
            print(json.dumps(described(hl7.parse(answer.strip(b"\x0b\x1c\r").decode()))))


if __name__ == "__main__":
    command, port = sys.argv[1:]
    asyncio.run(listen(int(port))) if command == "listen" else send(int(port))
