import io
import os
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pytest

from bulwarq.cli import main

pytestmark = pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux's /dev/full")


@pytest.fixture(params=["full", "broken pipe", "closed"])
def unwritable(request):
    if request.param == "closed":
        return None
    if request.param == "full":
        return Path("/dev/full").open("w")
    reader, writer = os.pipe()
    os.close(reader)
    return os.fdopen(writer, "w")


def exit_code(words, out, err):
    with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as end:
        main([str(word) for word in words])
    return end.value.code


@pytest.mark.parametrize("command", ["--version", "train --help", "predict", "audit"])
def test_a_result_that_cannot_be_printed_is_one_error(unwritable, command, model, table):
    audit = [model, table, "--out", "r", "--no-theft", "--max-rows", 3]
    words = [*command.split(), *{"predict": [model, table], "audit": audit}.get(command, [])]
    assert exit_code(words, unwritable, err := io.StringIO()) == 2
    assert err.getvalue().count("Error: Cannot write to standard output") == 1
    assert "Traceback" not in err.getvalue()
    assert Path("r/report.html").exists() == (command == "audit")


def test_messages_that_cannot_be_printed_lose_no_model(unwritable):
    assert exit_code(["train", "iris", "-o", "m", "--epochs", 5], io.StringIO(), unwritable) == 0
    assert Path("m").exists()


@pytest.mark.parametrize("redirection", [">/dev/full", ">&-", ">/dev/full 2>&1"])
@pytest.mark.parametrize("flags", ["", "-u"])
def test_the_exit_code_survives_pythons_own_last_flush(redirection, flags):
    line = f'"$0" {flags} -c "from bulwarq.cli import main; main()" --version {redirection}'
    run = subprocess.run(["sh", "-c", line, sys.executable], capture_output=True, text=True, check=False)
    assert run.returncode == 2
    assert len(run.stderr.splitlines()) == (0 if "2>" in redirection else 1)
