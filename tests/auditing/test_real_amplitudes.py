import numpy as np
import pytest

import bulwarq as bq

X = np.random.default_rng(0).normal(size=(30, 4))
X /= np.linalg.norm(X, axis=1, keepdims=True)
Y = np.arange(30) % 2


@pytest.mark.parametrize(
    ("x", "states", "noted"),
    [(X, False, True), (X, True, False), (2 * X, False, False), (np.eye(32)[:30], False, False)],
)
def test_the_loader_says_when_it_reads_unit_vectors_as_features(x, states, noted):
    assert any("states=True" in note for note in bq.load_data((x, Y), states=states).notes) == noted


@pytest.mark.parametrize(("scale", "said"), [(1, True), (2, False)])
def test_the_verdict_says_that_real_amplitudes_stayed_real_whatever_the_model(scale, said):
    data = bq.load_data((scale * X, Y))
    audit = bq.audit(bq.models.mlp(data), data, theft=False, progress=False)
    assert ("only real ones were tried" in " ".join(str(audit).split())) == said
