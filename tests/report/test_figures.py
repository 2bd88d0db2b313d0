from xml.etree import ElementTree

import matplotlib as mpl
import numpy as np
import pytest

from bulwarq.errors import InputError
from bulwarq.report import figures
from bulwarq.results.evaluation import Transfer

NAMES = "$x^$", "_<script>"


@pytest.fixture
def transfer(table_audit):
    return Transfer(
        threat=table_audit.evaluation.threat,
        attack="PGD",
        names=NAMES,
        n_samples=100,
        clean_accuracy=(0.99, 0.98),
        accuracy=((0.11, 0.62), (0.73, 0.24)),
    )


def texts(figure):
    return [
        element.text for element in ElementTree.fromstring(figures.rendered(figure)).iterfind(".//{*}text")
    ]


def test_the_heat_map_has_attackers_in_rows_and_victims_in_columns(transfer):
    axes = figures.transfer_figure(transfer).axes[0]
    row, column = (
        next(label.get_position()[side] for label in labels if label.get_text() == name)
        for side, labels, name in [
            (1, axes.get_yticklabels(), NAMES[0]),
            (0, axes.get_xticklabels(), NAMES[1]),
        ]
    )
    assert [text.get_text() for text in axes.texts if text.get_position() == (column, row)] == ["62%"]


def test_names_stay_text_whatever_the_users_matplotlib_settings(transfer):
    lines = [figures.Series(name, [1, 2], [0.5, 0.6], [(0.4, 0.6), (0.5, 0.7)]) for name in NAMES]
    with mpl.rc_context({"text.usetex": True}):
        for figure in (figures.transfer_figure(transfer), figures.line_figure(lines, "x")):
            assert set(NAMES) <= set(texts(figure))
        assert mpl.rcParams["text.usetex"]


def test_the_band_is_drawn_from_what_was_measured_and_proved(table_audit):
    evaluation, proof = table_audit.evaluation, table_audit.proof
    lines = {line.get_label(): line for line in figures.robustness_figure(evaluation, proof).axes[0].lines}
    upper, lower = (
        dict(lines[name].get_xydata()) for name in ("Attacked (upper bound)", "Proved (lower bound)")
    )
    assert [upper[point.eps] for point in evaluation.curve] == [point.accuracy for point in evaluation.curve]
    assert lower[evaluation.threat.eps] == proof.certified_accuracy
    assert (np.array(list(lower.values())) <= np.array(list(upper.values())) + 1e-6).all()


def test_a_figure_is_saved_in_the_format_that_its_name_asks_for(transfer, tmp_path):
    figure = figures.transfer_figure(transfer)
    for name, start in {"a.svg": b"<?xml", "a.pdf": b"%PDF", "a.PNG": b"\x89PNG"}.items():
        figures.save_figure(figure, tmp_path / name)
        assert (tmp_path / name).read_bytes().startswith(start)
    with pytest.raises(InputError, match="svg"):
        figures.save_figure(figure, tmp_path / "a.docx")


def test_a_quantity_that_is_no_accuracy_gets_its_own_axis():
    figure = figures.line_figure([figures.Series("bound", [1, 2], [30, 110])], "Epoch", y_label="Bound")
    low, high = figure.axes[0].get_ylim()
    assert low == 0 < 110 <= high
    assert not [text for text in texts(figure) if "%" in text]


def test_the_wrong_thing_to_draw_is_refused(table_audit, transfer):
    for call, message in [
        (lambda: figures.robustness_figure(table_audit), "audit.evaluation"),
        (lambda: figures.robustness_figure(table_audit.evaluation, 0.5), "audit.proof"),
        (lambda: figures.theft_figure(table_audit.theft), "audit.theft.audits"),
        (lambda: figures.cloning_figure(None), "audit_theft"),
        (lambda: figures.transfer_figure(transfer.accuracy), "transfer_matrix"),
        (lambda: figures.training_figure([0.5]), "train"),
        (lambda: figures.line_figure([figures.Series("a", [1, 2], [0.5])], "x"), "one y for each x"),
        (lambda: figures.save_figure("a.svg", figures.transfer_figure(transfer)), "figure first"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
