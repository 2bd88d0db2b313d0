import asyncio
import gc
import json
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import httpx
import pennylane as qml
import pytest
import torch

import bulwarq as bq
from benchmarks.gateway import ask_all, check_replies
from bulwarq.errors import BackendError, InputError, LimitError
from bulwarq.serve import Limits, Server, create_app

TOKEN = "correct-horse-battery"
ROW = [5.0, 3.0, 1.5, 0.2]


@pytest.fixture(scope="module")
def iris():
    return bq.load_data("iris")


@pytest.fixture(scope="module")
def pair(iris):
    return bq.train_split(iris, "stiq", epochs=10)


class Watched(bq.Simulator):
    """Records its batch sizes, and raises `error` if it has one."""

    def __init__(self):
        super().__init__()
        self.sizes, self.error = [], None

    def expectations(self, circuit, angles, *arguments, **options):
        self.sizes.append(len(angles))
        if self.error:
            raise self.error
        return super().expectations(circuit, angles, *arguments, **options)


def send(app, *requests, peer="127.0.0.1"):
    """Make the requests at once, in this process. Each is httpx's arguments, by default for a prediction."""

    async def run():
        transport = httpx.ASGITransport(app, client=(peer, 1))
        headers, default = {"content-type": "application/json"}, {"method": "POST", "url": "/predict"}
        async with httpx.AsyncClient(
            transport=transport, base_url="http://127.0.0.1", headers=headers
        ) as client:
            return await asyncio.gather(*(client.request(**default | request) for request in requests))

    return asyncio.run(run())


def statuses(app, *requests, **options):
    return [reply.status_code for reply in send(app, *requests, **options)]


def query(*rows, **fields):
    return {"content": json.dumps({"inputs": rows or [ROW], **fields})}


def get(url, **fields):
    return {"method": "GET", "url": url, **fields}


def test_a_reply_holds_the_combined_answer_and_nothing_else(pair, iris):
    (reply,) = send(create_app(pair), query(*iris.x_test.tolist()))
    assert set(reply.json()) == {"predictions"}
    check_replies(list(enumerate(predictions := reply.json()["predictions"])), pair, iris.x_test)
    assert len(predictions) == len(iris.x_test)
    for prediction in predictions:
        assert set(prediction) == {"label", "class", "probabilities"}
        assert prediction["class"] == iris.class_names[prediction["label"]]


@pytest.mark.parametrize(("owner", "client"), [(True, False), (False, True)])
def test_either_side_can_ask_for_the_class_only(pair, owner, client):
    (reply,) = send(create_app(pair, class_only=owner), query(class_only=client))
    assert set(reply.json()["predictions"][0]) == {"label", "class"}


def test_a_model_that_returns_probabilities_keeps_them_beside_a_row_that_overflows(iris):
    model = bq.models.hybrid(iris)
    model.logits = lambda rows: (rows[:, :3] * 1e10 / 1e10).softmax(1)
    model.outputs = bq.models.Outputs("probabilities")
    good, bad = send(create_app(model), query(), query([1e30, 0, 0, 0]))
    assert list(good.json()["predictions"][0]["probabilities"].values()) == pytest.approx(model([ROW])[0])
    assert (bad.status_code, "overflows" in bad.text) == (422, True)


def test_concurrent_queries_share_a_batch_and_keep_their_own_rows(pair, iris):
    parts, watched = iris.x_test[:21].split([1, 2, 3, 4, 5, 6]), Watched()
    replies = send(create_app(pair.on(watched, bq.Simulator())), *(query(*x.tolist()) for x in parts))
    assert watched.sizes == [21]
    for x, reply in zip(parts, replies, strict=True):
        check_replies(list(enumerate(reply.json()["predictions"])), pair, x)


@pytest.mark.parametrize(
    ("request_", "status", "reason"),
    [
        ({"content": "{"}, 422, "Invalid JSON"),
        ({"content": b"\xff"}, 422, "Invalid JSON"),
        ({"content": '{"inputs":' + "[" * 300}, 422, "Invalid JSON"),
        ({"content": '{"inputs":' + "[" * 70 + "1" + "]" * 70 + "}"}, 422, "inputs"),
        ({"content": "{}"}, 422, "inputs is missing"),
        ({"content": '{"inputs": []}'}, 422, "at least 1"),
        (query(share=0), 422, "share"),
        (query(*ROW), 422, r"shape \(4,\)"),
        (query(ROW[:3]), 422, r"shape \(1, 3\)"),
        (query(ROW, ROW[:3]), 422, "equal length"),
        (query([1, 2, 3, "4"]), 422, "only numbers"),
        (query([1, 2, 3, None]), 422, "only numbers"),
        (query([1, 2, 3, 10**400]), 422, "only numbers"),
        (query(ROW, [1, 2, float("nan"), 4]), 422, "Row 1 has nan at feature 2"),
        (query([1, 2, 3, float("inf")]), 422, "finite"),
        (query([1, 2, 3, 1e300]), 422, "infinite"),
        (query(*[ROW] * 11), 413, "11 rows"),
        ({"content": " " * 1001}, 413, "1,000 bytes"),
        (query() | {"headers": {"content-type": "text/plain"}}, 415, "application/json"),
    ],
)
def test_a_bad_query_gets_its_reason_and_spares_its_neighbours(pair, request_, status, reason):
    app = create_app(pair, limits=Limits(max_rows=10, max_body_bytes=1000))
    before, bad, after = send(app, query(), request_, query())
    assert (before.status_code, bad.status_code, after.status_code) == (200, status, 200)
    assert re.search(reason, bad.json()["detail"])


def test_a_body_of_unstated_length_is_cut_off_or_timed_out(pair):
    async def endless(chunk, pause):
        while True:
            yield chunk
            await asyncio.sleep(pause)

    app = create_app(pair, limits=Limits(max_body_bytes=1000, body_seconds=0.2))
    assert statuses(app, {"content": endless(b" " * 600, 0)}, {"content": endless(b" ", 60)}) == [413, 408]


def test_images_come_shaped_or_flat_and_within_bounds():
    data = bq.load_data("digits", classes=[0, 1])
    image, app = data.x_test[0], create_app(bq.models.amplitude(data, n_layers=1))
    rows = image, image.flatten(), image * 255, image * 0
    shaped, flat, bright, blank = send(app, *(query(row.tolist()) for row in rows))
    assert (shaped.status_code, shaped.json()) == (200, flat.json())
    assert "from 0 to 1" in bright.json()["detail"]
    assert "Row 0 has only zero" in blank.json()["detail"]


@pytest.mark.parametrize(
    ("error", "status"),
    [(BackendError("job 7 failed"), 502), (LimitError("budget"), 503), (OSError("key-123"), 500)],
)
def test_a_failed_share_gives_no_answer_and_the_service_lives_on(pair, error, status, caplog):
    app = create_app(pair.on(bq.Simulator(), watched := Watched()))
    watched.error = error
    for reply in send(app, query(), query()):
        assert (reply.status_code, list(reply.json())) == (status, ["detail"])
        assert str(error) not in reply.text
    assert (str(error) in caplog.text) == (status != 500)
    assert watched.sizes == [2]
    watched.error = None
    assert statuses(app, query(), get("/health")) == [200, 200]


def test_the_owners_mistake_is_not_blamed_on_the_client(pair, caplog):
    host = bq.Simulator(noise=bq.Noise(readout=[0.1]))
    for reply in send(create_app(pair.on(bq.Simulator(), host)), query(), query()):
        assert (reply.status_code, "readout" in reply.text) == (500, False)
    assert caplog.text.count("readout lists 1 qubit") == 1


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"limits": {"rate": 3}}, "must be a Limits"),
        ({"token": 10**20}, "16 or more"),
        ({"host": None}, "host is None"),
        ({"port": "80x"}, "Cannot listen"),
    ],
)
def test_a_wrong_argument_is_named(pair, wrong, message):
    with pytest.raises(InputError, match=message):
        Server(pair, **{"port": 0} | wrong)


def test_paid_answers_are_fresh_and_leave_nothing_on_disk(pair, tmp_path):
    def started():
        options = {"shots": 1000, "budget": 10**6, "journal": tmp_path}
        hosts = [bq.backends.PennyLane(device, provider=name, **options) for name, device in devices.items()]
        return create_app(pair.on(*hosts))

    devices = {name: qml.device("default.qubit", seed=0) for name in "ab"}
    replies = [send(app, query())[0].json()["predictions"] for _ in range(2) for app in [started()] * 2]
    assert len(set(map(str, replies))) == 4
    assert [path.name for path in tmp_path.iterdir()] == ["lock"]


def test_rate_and_backlog_are_limited(pair):
    app = create_app(pair, limits=Limits(rate=0.01))
    first, second = send(app, query(ROW, ROW), query())
    assert (first.status_code, second.status_code) == (200, 429)
    assert int(second.headers["retry-after"]) > 90
    assert statuses(create_app(pair, limits=Limits(max_rows=1)), *[query()] * 9) == [200] * 8 + [503]


def test_a_token_guards_everything_about_the_model(pair):
    def bearer(token):
        return {"headers": {"authorization": f"Bearer {token}".encode()}}

    app = create_app(pair, token=TOKEN, limits=Limits(rate=0.01))
    wrong = query(), query() | bearer("wrong"), query() | bearer("é"), get("/model")
    assert statuses(app, *wrong) == [401] * 4
    assert statuses(app, query() | bearer(TOKEN), get("/model") | bearer(TOKEN), get("/health")) == [200] * 3


def test_without_a_token_only_loopback_is_served(pair, monkeypatch):
    """Addresses here are only labels on in-process requests, and nothing can be bound."""
    monkeypatch.delattr("socket.create_server")
    app = create_app(pair)
    assert statuses(app, query(), peer="192.0.2.1") == [403]
    hosts = ["example.invalid", "127.0.0.1.example.invalid", "localhost:8000", "[::1]:8000"]
    assert statuses(app, *(query() | {"headers": {"host": host}} for host in hosts)) == [403, 403, 200, 200]
    origins = ["https://example.invalid", "null", "http://localhost:3000"]
    assert statuses(app, *(query() | {"headers": {"origin": o}} for o in origins)) == [403, 403, 200]
    for host in ("0.0.0.0", ""):
        with pytest.raises(InputError, match="needs a token"):
            Server(pair, host=host)
    for token in ("", "short"):
        with pytest.raises(InputError, match="16 or more"):
            Server(pair, token=token)


def test_one_thread_answers_every_batch_and_ends_with_its_service(pair):
    threads, backend = set(), bq.Simulator()
    real = backend.expectations
    backend.expectations = lambda *a, **k: threads.add(threading.current_thread()) or real(*a, **k)
    app = create_app(pair.on(backend))
    assert [statuses(app, query()) for _ in range(3)] == [[200]] * 3
    (thread,) = threads
    del app
    gc.collect()
    thread.join(10)
    assert not thread.is_alive()


def test_the_service_describes_itself(pair, iris):
    spec, model = (r.json() for r in send(create_app(pair), get("/openapi.json"), get("/model")))
    body = spec["paths"]["/predict"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    assert set(body["properties"]) == {"inputs", "class_only"}
    assert (model["input_shape"], model["class_names"]) == ([4], list(iris.class_names))
    (guarded,) = send(create_app(pair, token=TOKEN), get("/openapi.json"))
    assert guarded.json()["components"]["securitySchemes"]["token"]["scheme"] == "bearer"


def test_64_clients_on_a_socket_each_get_their_own_answers(pair, iris):
    x = iris.x_train.mean(0) + torch.randn(500, 4, generator=torch.Generator().manual_seed(0))
    server = Server(pair, port=0)
    port = int(server.url.rpartition(":")[2])
    (thread := threading.Thread(target=server.run)).start()
    try:
        replies = asyncio.run(ask_all(port, x.tolist(), len(x)))
        with pytest.raises(InputError, match="Cannot listen"):
            Server(pair, port=port)
    finally:
        server.stop()
        thread.join()
    assert len(replies) == len(x)
    check_replies(replies, pair, x)


def test_the_command_serves_a_file_and_stops_cleanly(pair, tmp_path, monkeypatch):
    bq.save(pair, path := tmp_path / "pair.safetensors")
    monkeypatch.setenv("BULWARQ_TOKEN", TOKEN)
    options = ["--port", "0", "--class-only", "--backend", "simulator", "--shots", "100"]
    command = [Path(sys.executable).with_name("bulwarq"), "serve", path, *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+", process.stderr.readline())[0]
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
                replies = [
                    client.post("/predict", json={"inputs": [ROW]}, headers=headers)
                    for headers in ({}, {"authorization": f"Bearer {TOKEN}"})
                ]
        finally:
            process.send_signal(signal.SIGINT)
        assert (process.stderr.read(), process.wait()) == ("", 0)
    assert replies[0].status_code == 401
    assert set(replies[1].json()["predictions"][0]) == {"label", "class"}


def test_states_are_sent_as_pairs_or_reals():
    x = torch.tensor([[0.6, 0.8j, 0, 0], [0, 0.6, 0, -0.8], [0.5, 0.5j, -0.5j, 0.5]])
    model = bq.models.amplitude(bq.Dataset.from_arrays(x, [0, 1, 0], x, [0, 1, 0]))
    app = create_app(model)
    rows = [0.6, [0, 0.8], 0, 0], [0, 0.6, 0, -0.8], torch.view_as_real(x[2]).tolist()
    reply, description = send(app, query(*rows), get("/model"))
    found = torch.tensor([list(each["probabilities"].values()) for each in reply.json()["predictions"]])
    assert torch.allclose(found, model.outputs.probabilities(model(x)).float(), atol=1e-6)
    assert description.json()["states"]
    bad = [1, 1, 0, 0], [1, 0, 0], [[1, 0, 0]] * 4, [True, 0, 0, 0], ["1j", 0, 0, 0], [1e300, 0, 0, 0], 1
    for reply in send(app, *(query(rows[0], row) for row in bad)):
        assert reply.status_code == 422
        assert "Row 1" in reply.json()["detail"]
