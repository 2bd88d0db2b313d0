"""What a report says to run next runs as it stands."""

import copy
import shlex
from pathlib import Path

import pytest

import bulwarq as bq
from bulwarq.auditing import Audit
from bulwarq.auditing.fooling import steps
from bulwarq.auditing.theft.verdict import limit_queries, seal
from bulwarq.cli import main
from bulwarq.report import comparisons
from tests.hostile import write_table

OWN_MODULE = "import torch\ndef build(): return torch.nn.Linear(4, 3)"


def run(command):
    program, *words = shlex.split(command)
    with pytest.raises(SystemExit) as ending:
        main(words)
    assert (program, ending.value.code) == ("bulwarq", 0)


def prove(audit):
    return steps.prove(audit, audit.robustness)


def audited(words):
    run(f"bulwarq audit {words} --no-theft --out report")
    return Audit.model_validate_json(Path("report/report.json").read_text("utf-8"))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_commands_run_and_keep_the_columns_and_every_earlier_model():
    write_table(Path("my table.csv"), 120)
    columns = "--label kind --ignore site --fixed width"
    run(f"bulwarq train 'my table.csv' {columns} --layers 2 -o sealed.safetensors")
    first = Path("sealed.safetensors").read_bytes()
    audit = audited("sealed.safetensors 'my table.csv' --eps 0.05")
    for step in steps.harden(audit), prove(audit), seal(audit):
        run(step.command)
    run(steps.guard(audit, audit.robustness, "").command)
    run(steps.harden(audited("sealed-hardened.safetensors 'my table.csv'")).command)
    schemas = [bq.load(path).schema for path in Path().glob("*.safetensors")]
    assert [(schema.n_features, schema.fixed_features) for schema in schemas] == [(3, (2,))] * 5
    assert Path("sealed.safetensors").read_bytes() == first


def test_no_suggestion_replaces_a_file():
    run("bulwarq train iris --layers 1 --epochs 1 -o m.safetensors")
    audit = audited("m.safetensors iris")
    for stem in "m-hardened", "m-hardened-2", "certified", "sealed":
        Path(f"{stem}.safetensors").touch()
    outputs = [step(audit).command.split()[-1] for step in (steps.harden, prove, seal)]
    assert outputs == ["m-hardened-3.safetensors", "certified-2.safetensors", "sealed-2.safetensors"]


def test_a_study_is_led_to_defences_and_then_to_proofs():
    grid = Path("grid.toml")
    grid.write_text('data.iris = {}\nmodels.fourier.epochs = 1\nthreats.near = {norm = "l2", eps = 0.05}\n')
    step = comparisons.next_step(bq.run_study(grid, "out", workers=1))
    assert step.action in Path("out/report.html").read_text("utf-8")
    grid.write_text(grid.read_text() + step.command)
    study = bq.run_study(grid, "out", workers=1)
    assert (study.reused, study.computed, study.failures) == (2, 2, ())
    assert '"proof"' in comparisons.next_step(study).action


def test_a_sealed_model_can_be_hardened_and_served(mocker):
    serving = mocker.patch("bulwarq.serve.Server")
    run("bulwarq split iris -o pair.safetensors")
    audit = audited("pair.safetensors iris")
    run(steps.harden(audit).command)
    run(limit_queries(audit).command)
    assert bq.load("pair-hardened.safetensors").kind == "sealed"
    assert serving.call_args.kwargs["class_only"]


def test_a_module_that_no_file_can_hold_is_hardened_in_python():
    Path("mine.py").write_text(OWN_MODULE)
    step = steps.harden(audited("mine.py:build iris"))
    assert "bq.train" in step.action
    assert not step.command


def test_python_runs_though_no_threat_was_given(table_audit, table_model, table):
    unproved = table_audit.model_copy(
        update={"robustness": table_audit.robustness.model_copy(update={"proof": None})}
    )
    guard = steps.guard(table_audit, table_audit.robustness, "")
    for step in (
        guard,
        steps.harden(table_audit),
        *map(prove, (table_audit, unproved)),
        seal(unproved),
    ):
        model = copy.deepcopy(table_model)
        names = {"bq": bq, "model": model, "data": table}
        assert "bq." in step.command
        exec(step.command, names)
        assert names["model"] is model


def test_nothing_is_to_be_trained_on_test_rows(table_audit):
    test_rows = table_audit.model_copy(update={"data": table_audit.data.model_copy(update={"n_train": 0})})
    assert [step(test_rows).command for step in (steps.harden, prove)] == ["", ""]
