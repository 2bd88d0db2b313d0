"""Clients that load `bulwarq serve` on loopback and check every reply, for `features` and the tests."""

import asyncio
import json
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import torch

BULWARQ = Path(sys.executable).with_name("bulwarq")


@contextmanager
def serving(path):
    """Serve a model file from another process, and yield its port."""
    with subprocess.Popen(
        [BULWARQ, "serve", path, "--port", "0"], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            yield int(re.search(r"127\.0\.0\.1:(\d+)", server.stderr.readline())[1])
        finally:
            server.terminate()


async def ask_all(port, rows, n_queries, seconds=60, n_clients=64):
    """Send one-row queries over kept-alive connections, and return (row index, prediction) for each."""
    head = "POST /predict HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
    bodies = [json.dumps({"inputs": [row]}) for row in rows]
    requests = [f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode() for body in bodies]
    turns, replies = iter(range(n_queries)), []

    # HTTP by hand, since a client library would take more of the machine than the server does.
    async def client():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for turn in turns:
            writer.write(requests[turn % len(rows)])
            headers = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(re.search(rb"content-length: (\d+)", headers)[1]))
            assert headers.startswith(b"HTTP/1.1 200"), body
            replies.append((turn % len(rows), json.loads(body)["predictions"][0]))
        writer.close()

    await asyncio.wait_for(asyncio.gather(*(client() for _ in range(n_clients))), seconds)
    return replies


def check_replies(replies, model, x):
    """Fail unless each reply is the model's answer to its own query."""
    expected = model(x).detach().softmax(1)[[index for index, _ in replies]]
    found = torch.tensor([list(reply["probabilities"].values()) for _, reply in replies])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert [reply["label"] for _, reply in replies] == expected.argmax(1).tolist()
