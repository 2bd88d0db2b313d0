"""A new kind of model and a new section of the audit each take one definition and one entry in a table."""

import json
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from pydantic import PositiveInt
from torch import nn

import bulwarq as bq
from bulwarq.arguments.settings import Settings
from bulwarq.auditing import Audit
from bulwarq.auditing.section import Figure, Section
from bulwarq.auditing.sections import SECTIONS
from bulwarq.cli import main
from bulwarq.kinds import KINDS, Kind
from bulwarq.models.base import Classifier, builder
from bulwarq.results.base import Record
from bulwarq.results.finding import Answer, advice
from bulwarq.results.study import Overview
from bulwarq.study.steps import perform


class Toy(Classifier):
    kind = "toy"

    class Config(Settings):
        width: PositiveInt

    def __init__(self, schema, config):
        super().__init__(schema, config)
        self.layers = nn.Sequential(nn.Linear(schema.n_features, config.width), nn.Linear(config.width, 3))

    def logits(self, rows):
        return self.layers(rows)


@builder
def toy(data, *, width: PositiveInt = 5, seed: int = 0):
    return Toy(data.schema, Toy.Config(width=width))


class Size(Record):
    n_weights: int


class Bulk(Section):
    name, key, question, Result = "bulk", "size", "Is it large?", Size
    template = """
        {% macro summary() %}{% endmacro %}
        {% macro chapter() %}<h2>Weighing it</h2><p>{{ result.n_weights }} numbers</p>{% endmacro %}
    """
    overview = Overview(question="Are they large?", quantity="Weights", measure="n_weights", title="Bulk")

    def measure(self, request):
        return Size(n_weights=sum(map(torch.numel, request.model.parameters())))

    def judge(self, result, audit):
        step = advice("grow", "Add a layer.")
        return Answer(self.question, "No.", "good", f"It has {result.n_weights} weights.", step=step)

    def figures(self, result):
        yield Figure("n_weights", None, result.n_weights)


@pytest.fixture(autouse=True)
def _extended(monkeypatch, tmp_path):
    monkeypatch.setitem(KINDS, "toy", Kind("Toy net", lambda: (Toy, toy, bq.train), runs_circuits=False))
    monkeypatch.setitem(SECTIONS, "bulk", Bulk())
    monkeypatch.chdir(tmp_path)


def run(command):
    with pytest.raises(SystemExit) as end:
        main(command.split())
    assert end.value.code == 0


def test_they_appear_in_commands_files_the_terminal_the_json_and_the_page(capsys):
    run("train iris --model toy -o m.safetensors")
    model, data = bq.load("m.safetensors"), bq.load_data("iris")
    assert bq.retrain(model, data)(data.x_test).equal(model(data.x_test))
    run("audit m.safetensors iris --only bulk --out report")
    terminal = capsys.readouterr().out
    assert all(text in terminal for text in ("Is it large? No.", "It has 43 weights.", "Next: Add a layer."))
    text, page = (Path("report", name).read_text("utf-8") for name in ("report.json", "report.html"))
    assert (json.loads(text)["size"], json.loads(text)["model"]["kind"]) == ({"n_weights": 43}, "toy")
    assert Audit.model_validate_json(text).size == Size(n_weights=43)
    assert all(text in page for text in ("Toy net on iris", "Is it large?", "Weighing it", "43 numbers"))
    assert bq.audit(model, data).size == Size(n_weights=43)


def test_they_appear_in_a_study(monkeypatch):
    @contextmanager
    def in_this_process(datasets, n_workers):  # a worker would import the tables afresh, without the toys
        def submit(order, name, members):
            future = Future()
            future.set_result(perform(order, datasets[name], members))
            return future

        n_threads = torch.get_num_threads()
        yield submit
        torch.set_num_threads(n_threads)

    monkeypatch.setattr("bulwarq.study.runner.local_pool", in_this_process)
    Path("s.toml").write_text('measure = ["bulk"]\ndata.iris = {}\nmodels.toy.width = 7')
    run("study s.toml --out out")
    assert "iris,toy,none,,0,n_weights,,59" in Path("out/results.csv").read_text("utf-8")
    assert all(text in Path("out/report.html").read_text("utf-8") for text in ("Are they large?", "<h3>Bulk"))
