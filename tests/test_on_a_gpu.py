"""The features on CUDA tensors, against the same on the CPU."""

import copy
import io

import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import bulwarq as bq
from bulwarq.circuits import Circuit, Slot, op
from tests.cli.conftest import run
from tests.random_circuits import random_angles, random_circuit, with_gradients

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def on(device, *words):
    result = run(*words, "--device", device)
    assert result.code == 0, result.err
    return result.out


@pytest.fixture(scope="module")
def data():
    return bq.load_data("wine")


@pytest.fixture(scope="module")
def pair(data):
    bq.train(model := bq.models.reuploading(data), data, progress=False)
    return model, copy.deepcopy(model).cuda()


def test_the_kernel_matches_the_portable_engine():
    pytest.importorskip("numba_cuda")
    from benchmarks.cuda import check

    check()


@pytest.mark.parametrize("n_rows", [0, 1, 9])
@pytest.mark.parametrize(
    "circuit",
    [Circuit(2, []), Circuit(2, [op("H", 0)]), Circuit(2, [op("RZ", 1, Slot(2))]), random_circuit(2, 0)],
)
@pytest.mark.parametrize("noise", [None, bq.Noise(depolarizing=0.02)])
def test_odd_circuits_on_a_side_stream(circuit, n_rows, noise):
    angles, simulator = random_angles(circuit, n_rows, 0), bq.Simulator(noise=noise)
    with torch.cuda.stream(torch.cuda.Stream()):
        there = simulator.expectations(circuit, angles.cuda(), ["ZI", "XY"]).cpu()
    here = simulator.expectations(circuit, angles, ["ZI", "XY"])
    assert_close(with_gradients(there, angles), with_gradients(here, angles))


def test_attacks_and_proofs_agree(data, pair):
    threat = bq.Linf(0.1, scale=data.ranges[1] - data.ranges[0])
    here, there = (bq.evaluate(model, data.x_test, data.y_test, threat) for model in pair)
    assert there.robust_accuracy == pytest.approx(here.robust_accuracy, abs=0.03)
    assert here.robust_accuracy < here.clean_accuracy
    here, there = (bq.certify(model, data.x_test, data.y_test, threat) for model in pair)
    assert there.certified_accuracy == pytest.approx(here.certified_accuracy, abs=0.03)
    here, there = (bq.certify_smoothed(model, data.x_test, data.y_test, sigma=0.1) for model in pair)
    assert there.accuracy_at(0.1) == pytest.approx(here.accuracy_at(0.1), abs=0.06)


@pytest.mark.parametrize("method", ["sealed", "stiq"])
def test_the_command_line_splits_audits_and_predicts(method, tmp_path):
    path = tmp_path / "model.safetensors"
    on("cuda", "split", "wine", "--method", method, "-o", path)
    on("cuda", "audit", path, "wine", "--out", tmp_path / "out")
    here, there = (
        pd.read_csv(io.StringIO(on(device, "predict", path, "wine"))) for device in ("cpu", "cuda")
    )
    pd.testing.assert_frame_equal(there, here, atol=1e-3)


@pytest.mark.parametrize("defense", ["adversarial", "certified"])
def test_the_command_line_trains(defense, data, tmp_path):
    on("cuda", "train", "wine", "--defense", defense, "--eps", 0.02, "-o", path := tmp_path / "m.safetensors")
    assert (bq.load(path)(data.x_test).argmax(1) == data.y_test).float().mean() > 0.9
