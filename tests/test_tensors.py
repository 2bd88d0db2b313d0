import pytest

import bulwarq as bq
from bulwarq.errors import InputError
from tests.small_data import blobs

DATA = blobs()
X, Y = DATA.x_train, DATA.y_train


@pytest.mark.parametrize(
    "call",
    [
        lambda x: bq.models.fourier(DATA)(x),
        lambda x: bq.evaluate(bq.models.fourier(DATA), x, Y, bq.Linf(0.1)),
        lambda x: bq.certify(bq.models.reuploading(DATA), x, Y, bq.Linf(0.1)),
        lambda x: bq.Dataset.from_arrays(x, Y, x, Y),
        lambda x: bq.load_data((x, Y)),
    ],
)
def test_sparse_inputs_are_refused(call):
    with pytest.raises(InputError, match="to_dense"):
        call(X.to_sparse())
