"""Attacked inputs are nearly all of a report's JSON, so they are packed."""

import base64
import io
import json

import numpy as np
import pytest
import torch
from pydantic import ValidationError

from bulwarq.results.evaluation import Evaluation


def written(audit, inputs):
    return audit.evaluation.model_copy(update={"adversarial": inputs}).model_dump_json()


def test_attacked_images_take_under_three_bytes_a_pixel_and_numpy_reads_them(table_audit):
    rng = np.random.default_rng(0)
    images = (rng.integers(0, 256, (500, 16, 16)) / 255 + rng.choice([-0.1, 0.1], (500, 16, 16))).clip(0, 1)
    text = written(table_audit, torch.from_numpy(images).float())
    assert len(text) < 3 * images.size
    stored = np.load(io.BytesIO(base64.b64decode(json.loads(text)["adversarial"])))["x"]
    assert np.array_equal(stored, images.astype(np.float32))


@pytest.mark.parametrize("inputs", [torch.zeros(0, 2, 3), torch.ones(2, 3).double(), torch.eye(2).bfloat16()])
def test_shape_and_values_survive(table_audit, inputs):
    again = Evaluation.model_validate_json(written(table_audit, inputs)).adversarial
    torch.testing.assert_close(again, inputs.to(torch.result_type(inputs, torch.ones(1))), atol=0, rtol=0)


def test_damaged_inputs_are_named(table_audit):
    fields = json.loads(table_audit.evaluation.model_dump_json())
    with pytest.raises(ValidationError, match="adversarial"):
        Evaluation.model_validate(fields | {"adversarial": fields["adversarial"][:100]})
