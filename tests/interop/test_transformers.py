import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import decomposition, preprocessing, random_projection
from sklearn.compose import ColumnTransformer
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_selection import SelectKBest
from sklearn.impute import SimpleImputer
from sklearn.pipeline import FeatureUnion, make_pipeline

from bulwarq.errors import UnsupportedError
from bulwarq.interop.sklearn.transformers import transformed

RANDOM = np.random.default_rng(3)
TABLE = pd.DataFrame(RANDOM.random((40, 4)) * [1, 10, 100, 0.1] + 5, columns=list("abcd"))
LABELS = np.arange(40) % 3
UNSEEN = np.vstack([RANDOM.normal(5, 60, (5, 4)), np.zeros(4)])
SCALER = preprocessing.StandardScaler


@pytest.mark.parametrize(
    "step",
    [
        *(SCALER(**options) for options in ({}, {"with_mean": False}, {"with_std": False})),
        preprocessing.MinMaxScaler((-1, np.pi)),
        preprocessing.MinMaxScaler((-1, np.pi), clip=True),
        preprocessing.MaxAbsScaler(),
        preprocessing.RobustScaler(),
        preprocessing.RobustScaler(with_centering=False),
        *map(preprocessing.Normalizer, ("l1", "l2", "max")),
        preprocessing.PolynomialFeatures(3),
        preprocessing.FunctionTransformer(np.arctan),
        decomposition.PCA(2),
        decomposition.PCA(3, whiten=True),
        decomposition.IncrementalPCA(2),
        decomposition.TruncatedSVD(2),
        decomposition.FastICA(2, random_state=0, tol=0.1),
        random_projection.GaussianRandomProjection(2, random_state=0),
        random_projection.SparseRandomProjection(2, random_state=0),
        LinearDiscriminantAnalysis(),
        LinearDiscriminantAnalysis("eigen", n_components=1),
        SelectKBest(k=2),
        SimpleImputer(),
        make_pipeline(SCALER(), "passthrough", decomposition.PCA(2)),
        FeatureUnion([("a", SCALER()), ("b", "passthrough"), ("c", "drop")], transformer_weights={"a": 2}),
        ColumnTransformer([("a", SCALER(), ["d", "b"]), ("b", "drop", [0])], remainder="passthrough"),
        ColumnTransformer([("a", SCALER(), slice("b", "c")), ("b", SCALER(), [True, False, False, True])]),
        ColumnTransformer([("a", "passthrough", slice(1, 3)), ("b", SCALER(), [])]),
    ],
    ids=lambda step: type(step).__name__,
)
def test_a_transformer_in_torch_matches_its_own_transform(step):
    wanted = step.fit(TABLE, LABELS).transform(pd.DataFrame(UNSEEN, columns=TABLE.columns))
    np.testing.assert_allclose(transformed(step, torch.tensor(UNSEEN)), wanted, atol=1e-9)
    np.testing.assert_allclose(transformed(step, torch.tensor(UNSEEN[0])), np.array(wanted)[0], atol=1e-9)


class Doubled(SCALER):
    def transform(self, rows):
        return 2 * super().transform(rows)


@pytest.mark.parametrize(
    "step",
    [
        Doubled(),
        preprocessing.QuantileTransformer(n_quantiles=5),
        preprocessing.FunctionTransformer(lambda rows: rows),
        SimpleImputer(missing_values=0),
    ],
)
def test_a_step_with_no_version_in_torch_is_refused_by_name(step):
    with pytest.raises(UnsupportedError, match=type(step).__name__):
        transformed(step.fit(TABLE), torch.tensor(UNSEEN))
