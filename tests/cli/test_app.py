import os
import subprocess
import sys
from pathlib import Path

import pytest
from typer.main import get_command

import bulwarq as bq
from bulwarq.cli.app import app
from bulwarq.cli.split import Method
from bulwarq.cli.train import Defense
from bulwarq.defenses.catalogue import DEFENSES
from bulwarq.kinds import KINDS
from bulwarq.split.base import SplitModel

COMMANDS = get_command(app).commands


def test_help_loads_no_heavy_library():
    code = f"""
import contextlib, sys
from bulwarq.cli import main
heavy = {{"torch", "numpy", "pydantic", "matplotlib", "jinja2"}}
for command in [[], *([name] for name in {list(COMMANDS)})]:
    with contextlib.suppress(SystemExit):
        main([*command, "--help"])
    assert not heavy & set(sys.modules), heavy & set(sys.modules)
    heavy.discard("pydantic")  # typer itself needs it to describe a command's options
"""
    out = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert out.count("Usage: bulwarq") == 1 + len(COMMANDS)


def test_the_version(bulwarq):
    assert bulwarq("--version").out == f"bulwarq {bq.__version__}\n"


@pytest.mark.parametrize("name", ["train", "split", "predict", "audit", "calibrate"])
def test_commands_that_read_data_and_run_circuits_share_their_options(name):
    offered = {option for parameter in COMMANDS[name].params for option in parameter.opts}
    assert offered >= {"--label", "--ignore", "--backend", "--shots", "--budget", "--allow-same-provider"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train absent.csv -o m", "no file or folder absent.csv"),
        ("train iris -o m --eps 0.1", "Add --defense"),
        ("train iris -o m --defense trades --eps nan", "eps"),
        ("train iris -o m --from other --qubits 2", "--qubits cannot apply"),
        ("train iris -o m --model fourier --layers 2", "has no circuit"),
        ("train iris -o m --model kernel --layers 2", "size from the data"),
        ("train iris -o m --model fourier --shots 10", "no circuit to run"),
        ("train iris -o m --model nonsense", "nonsense"),
        ("train iris -o m --backend nonsense", "no backend 'nonsense'"),
        ("train iris -o m --backend simulator --backend simulator", "not split"),
        ("train iris -o m --budget 10", "Add --backend"),
        ("train iris -o m --device cuda:99", "cannot use the device 'cuda:99'"),
        ("train iris -o m --device meta", "cannot use the device 'meta'"),
        ("split iris -o m --epochs 3", "no effect"),
        ("audit absent.safetensors iris --out r", "absent.safetensors"),
        ("audit m iris --out r --min-robust-accuracy 90", "--min-robust-accuracy"),
        ("audit m iris --out r --min-robust-accuracy nan", "--min-robust-accuracy"),
        ("audit model.py iris --out r", "model.py:build"),
        ("audit absent.py:build iris --out r", "no file absent.py"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(refused, words, message):
    assert message in refused(*words.split())
    assert list(Path().iterdir()) == []


@pytest.fixture
def no_work(monkeypatch):
    monkeypatch.setattr(
        "bulwarq.cli.trained_model.load_data", lambda *_, **__: pytest.fail("work was started")
    )


@pytest.mark.usefixtures("no_work")
def test_an_output_never_replaces_an_input(refused, table, model):
    Path("link").symlink_to(table)
    Path("out").mkdir()
    Path("out/report.json").hardlink_to(model)
    for words in (
        ["train", table, "-o", table],
        ["split", table, "-o", "link"],
        ["train", table, "--from", model, "-o", model],
        ["calibrate", model, table, "-o", model],
        ["audit", model, table, "--out", "out"],
    ):
        assert "is an input" in refused(*words)


@pytest.mark.usefixtures("no_work")
def test_an_output_never_replaces_a_file_of_another_kind(refused, model):
    names = "notes.txt", "hardened.safetensors"
    for name in names:
        Path(name).write_text("mine")
    for words in ["train", "iris"], ["split", "iris"], ["calibrate", model, "iris"]:
        assert "notes.txt exists and is not a Bulwarq model" in refused(*words, "-o", "notes.txt")
    assert "hardened.safetensors exists" in refused("demo", "--out", ".")
    with pytest.raises(bq.errors.FileError, match="not a Bulwarq model"):
        bq.save(bq.load(model), "notes.txt")
    assert {path.name: path.read_text() for path in Path().iterdir()} == dict.fromkeys(names, "mine")


@pytest.mark.usefixtures("no_work")
def test_an_unwritable_output_is_refused_before_any_work(refused, model):
    Path("file").write_text("mine")
    assert "Cannot write" in refused("train", "iris", "-o", "file/deeper/m")
    assert "Cannot write" in refused("audit", model, "iris", "--out", "file")
    assert "Cannot write" in refused("demo", "--out", "file")
    assert "folder or a device" in refused("split", "iris", "-o", ".")
    assert Path("file").read_text() == "mine"


@pytest.mark.skipif(not hasattr(os, "geteuid") or os.geteuid() == 0, reason="permissions do not bind root")
@pytest.mark.usefixtures("no_work")
def test_permissions_are_checked_first(refused):
    Path("locked").mkdir(0o500)
    Path("kept").touch(0o400)
    assert "Permission denied" in refused("train", "iris", "-o", "locked/m")
    assert "Permission denied" in refused("train", "iris", "-o", "kept")


def test_an_escape_code_in_an_error_is_spelt_out(refused):
    assert "\\x1b[2J" in refused("train", "\x1b[2J.csv", "-o", "m")


def test_a_crash_is_not_taken_for_a_missed_threshold(bulwarq, monkeypatch):
    monkeypatch.setattr("bulwarq.cli.trained_model.load_data", lambda *_, **__: 1 / 0)
    assert "ZeroDivisionError" in bulwarq("train", "iris", "-o", "m", code=3).err


@pytest.mark.parametrize(("error", "code"), [(bq.BulwarqError, 2), (KeyboardInterrupt, 130)])
def test_a_failed_command_is_marked_so_that_its_paid_jobs_are_kept(bulwarq, mocker, error, code):
    mark = mocker.patch("bulwarq.backends.mark_interrupted")
    bulwarq("--version")
    mark.assert_not_called()
    mocker.patch("bulwarq.cli.trained_model.load_data", side_effect=error)
    bulwarq("train", "iris", "-o", "m", code=code)
    mark.assert_called_once()


def test_a_rerun_reuses_the_paid_jobs_of_a_failed_command_and_never_those_of_a_finished_one(tmp_path):
    bq.save(bq.models.hybrid(bq.load_data("iris"), n_qubits=2, n_layers=1), "m")
    code = f"""
import sys
from pathlib import Path
import numpy as np
import bulwarq as bq
from bulwarq.backends.device import Device
from bulwarq.cli import main, placement
from tests.backends.mock_disk import DiskProvider

class Provider(DiskProvider):
    max_circuits = max_executions = 10_000
    def fetch(self, job, job_id):
        return np.full((len(job.angles), 2), 0.5 * int(job_id))

def fail(_):
    raise bq.BulwarqError("after paying")

provider = Provider(Path({str(tmp_path / "sent")!r}))
placement.by_name = lambda name, **options: Device(provider, gradient="spsa", journal="jobs", **options)
if sys.argv[1] == "fail":
    placement.say_spending = fail
main("predict m iris --backend disk --shots 1 --budget 150".split())
"""
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}

    def predict(ending):
        run = subprocess.run(
            [sys.executable, "-c", code, ending], capture_output=True, env=environment, check=False
        )
        assert run.returncode == (2 if ending == "fail" else 0), run.stderr.decode()
        return run.stdout, len(Path("sent").read_text().split())

    failed, resumed, fresh = map(predict, ("fail", "finish", "finish"))
    assert failed == resumed
    assert (resumed[1], fresh[1]) == (1, 2)
    assert fresh[0] != resumed[0]


def test_training_on_bundled_data_loads_no_library_that_it_does_not_use():
    bq.load_data("iris")  # which leaves a copy in the cache
    code = "import sys; from bulwarq.cli import main\ntry: main()\nfinally: print(*sys.modules)"
    words = [sys.executable, "-c", code, "train", "iris", "-o", "m", "--epochs", "1"]
    loaded = subprocess.run(words, capture_output=True, text=True, check=True).stdout.split()
    assert "torch" in loaded
    assert not {"sklearn", "pandas", "matplotlib", "scipy.stats"} & set(loaded)


def test_the_options_offer_every_defence_and_split_kind():
    """They are spelt out, since --help must not load torch."""
    assert set(Defense) == set(DEFENSES)
    assert set(Method) == {name for name, kind in KINDS.items() if issubclass(kind.cls, SplitModel)}
