from dataclasses import replace

import pytest

import bulwarq as bq
from bulwarq.auditing.fooling import FOOLING
from bulwarq.auditing.theft import THEFT
from bulwarq.results.study import Cell, Remark, Study
from tests.hostile import CLASSES, write_table


@pytest.fixture(scope="session")
def table(tmp_path_factory):
    path = write_table(tmp_path_factory.mktemp("report") / "table.csv", 120)
    return replace(bq.load_data(path, label="kind"), name="</title><script>alert(3)</script>" + "w" * 80)


@pytest.fixture(scope="session")
def table_model(table):
    model = bq.models.hybrid(table, n_qubits=3, n_layers=2)
    bq.train(model, table, epochs=30)
    return model


@pytest.fixture(scope="session")
def table_audit(table_model, table):
    return bq.audit(table_model, table)


@pytest.fixture(scope="session")
def images():
    data = bq.load_data("digits", classes=[0, 1, 7])
    return replace(data, x_test=data.x_test[::5], y_test=data.y_test[::5])


@pytest.fixture(scope="session")
def image_audit(images):
    models = bq.models.amplitude(images, n_layers=3), bq.models.fourier(images)
    for model in models:
        bq.train(model, images, epochs=10, learning_rate=0.05)
    return bq.audit(models[0], images, bq.Linf(0.2), before=models[1], theft=False)


@pytest.fixture(scope="session")
def split_audits():
    data = bq.load_data("iris")
    pairs = {
        "stiq": bq.train_split(data, "stiq", n_qubits=2, n_layers=2, epochs=30),
        "sealed": bq.train_split(data, n_qubits=2, n_layers=2),
    }
    return {method: bq.audit(pair, data) for method, pair in pairs.items()}


@pytest.fixture(scope="session")
def study():
    """Three models of which two share no seed, so that the transfer matrix has holes."""
    seeds, rows = {CLASSES[0]: (0, 1), "weak": (0,), "late": (1,)}, []
    for rank, (model, own) in enumerate(seeds.items()):
        for seed in own:
            clean, attacked = (Cell("iris", model, "none", threat, seed) for threat in ("", "small"))
            rows += [(clean, "accuracy", None, 0.9), (clean, "loss", None, 0.1 + seed)]
            rows += [(clean, "theft_advantage", None, 0.05)]
            rows += [(clean, "thief_accuracy_at_labels", labels, 0.8) for labels in (1, 5)]
            rows += [(attacked, "robust_accuracy", None, (0.8, 0.3, 0.5)[rank] + 0.02 * seed)]
            rows += [(attacked, "accuracy_at_eps", eps, 0.9 - eps) for eps in (0, 0.05, 0.1)]
            rows += [(attacked, "transfer_accuracy", other, 0.6) for other in seeds if seed in seeds[other]]
    remarks = [Remark(cell=Cell("iris", "weak", "none", "small", seed), text="No proof.") for seed in (0, 1)]
    return Study(
        name="grid",
        seeds=(0, 1),
        threats={"small": ("linf", 0.05)},
        sections=[
            FOOLING.overview,
            THEFT.overview.model_copy(update={"figures": ("theft_advantage", "thief_accuracy_at_labels")}),
        ],
        computed=0,
        reused=0,
        failures=(),
        warnings=remarks,
        notes={"iris": ()},
        measurements=rows,
    )


@pytest.fixture(scope="session")
def results(table_audit, table_model, table, study):
    """One of each kind of result, with words that its display must hold."""
    x, y, models = table.x_test, table.y_test, {"a": table_model, "b": table_model}
    return [
        (table_audit, "Can it be fooled?"),
        (table_audit.evaluation, "upper bound"),
        (table_audit.proof, "Proved safe"),
        (table_audit.theft.audits[0], "Can it be stolen? Yes, if it is hosted."),
        (bq.certify_smoothed(table_model, x[:2], y[:2], sigma=0.1), "not the model itself"),
        (bq.transfer_matrix(models, x, y, bq.Linf(0.1)), "attacked by"),
        (bq.train(bq.models.fourier(table), table, epochs=3), "3 epochs"),
        (study, "Can they be fooled?"),
    ]
