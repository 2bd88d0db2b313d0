"""Saved files are a contract: those of every format keep giving the logits that they gave then."""

import json
from pathlib import Path

import pytest
import torch

import bulwarq as bq
from bulwarq.kinds import KINDS
from bulwarq.storage.model_file import FORMAT

HERE = Path(__file__).parent


def test_each_kind_has_a_file_in_the_current_format():
    assert {path.stem for path in (HERE / f"format-{FORMAT}").glob("*.safetensors")} == set(KINDS)


@pytest.mark.parametrize("path", sorted(HERE.glob("format-*/*.safetensors")), ids=lambda path: path.stem)
def test_a_stored_file_gives_its_logits(path):
    model, expected = bq.load(path), json.loads(path.with_suffix(".json").read_text())
    assert model.kind == path.stem.partition("-")[0]
    x = torch.view_as_complex(torch.tensor(expected["x"])) if model.schema.states else expected["x"]
    torch.testing.assert_close(model(x).float(), torch.tensor(expected["logits"]), atol=1e-3, rtol=0)
