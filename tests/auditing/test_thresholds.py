"""No good verdict, and no pass, without evidence."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import bulwarq as bq
from bulwarq.cli import main
from bulwarq.data.scored_rows import sample_of_test_rows
from bulwarq.errors import InputError, ThresholdError

RANDOM = np.random.default_rng(0)


def above(cut, n_features=2):
    """Give class 1 where the first feature is above `cut`."""
    model = nn.Linear(n_features, 1)
    model.load_state_dict({"weight": 10 * torch.eye(1, n_features), "bias": torch.tensor([-10.0 * cut])})
    return model


def task(n_common=300, n_rare=30, rare=(2, 3), **options):
    """The common class lies below -1 on the first feature, and the rare class within `rare`."""
    parts = []
    for _ in range(2):
        first = np.r_[RANDOM.uniform(-5, -1, n_common), RANDOM.uniform(*rare, n_rare)]
        parts += [np.c_[first, RANDOM.normal(size=len(first))], np.r_[[0] * n_common, [1] * n_rare]]
    return bq.Dataset.from_arrays(*parts, **{"class_names": ["well", "ill"]} | options)


def audited(data, threat=None, model=None):
    return bq.audit(model or above(0), data, threat or bq.Linf(0.5), theft=False)


def test_a_robust_model_passes_and_its_verdict_says_what_was_not_tested():
    audit = audited(task())
    audit.require(min_robust_accuracy=1)
    assert audit.answers[0].word == "Not by these attacks."
    assert "Not tested: larger changes or other kinds of change; backdoors" in str(audit)
    with pytest.raises(ThresholdError, match="Certified accuracy is 0,"):
        audit.require(min_certified_accuracy=0.1)


def test_a_rare_class_that_is_wiped_out_decides_the_verdict_and_the_threshold():
    audit = audited(task(n_common=600, n_rare=12, rare=(0.1, 0.4)))
    assert audit.robust_accuracy > 0.98
    assert audit.answers[0].word == "Yes, often."
    assert "“ill”, whose accuracy on 12 rows falls from 100% to 0%" in audit.answers[0].reason
    audit.require(min_robust_accuracy=0.5)
    with pytest.raises(ThresholdError, match=r"0\.5 as a mean over classes \(“ill” has 0\)"):
        audit.require(min_robust_accuracy=0.51)


def test_one_lost_class_among_many_is_not_called_rare():
    y = torch.arange(750) % 30
    x = torch.eye(30)[y] * torch.where(y == 7, 0.5, 5)[:, None] + 0.01 * torch.rand(750, 30)
    data = bq.Dataset.from_arrays(x + 1e-3, y, x, y)
    assert audited(data, model=nn.Identity()).answers[0].word == "Yes, often."


def test_overall_accuracy_counts_where_it_is_the_lower():
    audit = audited(task(), model=above(-3))  # it loses most of the common class
    with pytest.raises(ThresholdError, match=f"is {audit.robust_accuracy:.4g}, below"):
        audit.require(min_robust_accuracy=0.6)


def only_test_rows(data, rows):
    return replace(data, x_test=data.x_test[rows], y_test=data.y_test[rows])


def with_flag(data, odd_code=1):
    """Make the feature that decides the class 1 or -1."""
    x_train, x_test = (torch.stack([x[:, 0].sign(), x[:, 1]], 1) for x in (data.x_train, data.x_test))
    x_train[-1, 0] = odd_code
    return bq.Dataset.from_arrays(x_train, data.y_train, x_test, data.y_test)


@pytest.mark.parametrize(
    ("data", "threat", "code"),
    [
        (task(8, 8), None, "few-rows"),
        (task(300, 3), None, "few-rows"),
        (only_test_rows(task(), slice(300)), None, "single-class"),
        (task(), bq.Linf(0), "no-change"),
        (task(), bq.Linf(1e-12), "no-change"),
        (task(fixed=[0, 1]), None, "no-change"),
        (task(fixed=[0]), None, "no-influence"),
        (task(), bq.L2(0.5, scale=[1e-12, 1]), "no-influence"),
        (with_flag(task()), None, "no-influence"),
        (with_flag(task(), odd_code=3), None, "no-influence"),
        (only_test_rows(task(), [*range(300), *[300] * 60]), None, "few-rows"),
        (replace(same := task(), x_test=same.x_train), None, "training-rows"),
    ],
)
def test_no_threshold_passes_without_evidence(data, threat, code, tmp_path):
    audit = audited(data, threat)
    answer = audit.answers[0]
    assert (audit.robust_accuracy, answer.tone) == (1, "unknown")
    (finding,) = (finding for finding in answer.findings if finding.severity == "warning")
    assert finding.code == code
    assert finding.title in audit.save(tmp_path).read_text("utf-8")
    with pytest.raises(ThresholdError, match=finding.title):
        audit.require(min_robust_accuracy=0)


def test_copies_of_a_test_row_do_not_narrow_an_interval():
    once, thrice = (audited(only_test_rows(task(15, 15), [*range(30)] * n)) for n in (1, 3))
    assert thrice.evaluation.robust_interval == once.evaluation.robust_interval


def test_a_sample_with_extra_rare_rows_gives_the_totals_of_the_whole():
    data, model = task(n_common=950, n_rare=50), above(-9)  # it is right on the rare class alone
    sample = sample_of_test_rows(data, 40, RANDOM.permutation(1000))
    evaluation = audited(sample, model=model).evaluation
    assert [row.n_samples for row in evaluation.per_class] == [20, 20]
    assert (evaluation.clean_accuracy, evaluation.curve[-1].accuracy) == pytest.approx((0.05, 0.05))
    assert evaluation.weighting.effective_rows == pytest.approx(1 / (0.95**2 / 20 + 0.05**2 / 20))


def test_a_fixed_column_that_hardly_matters_is_no_obstacle():
    audited(task(fixed=[1])).require(min_robust_accuracy=1)


def test_a_class_without_test_rows_counts_as_lost():
    model = nn.Linear(2, 3, bias=False)
    model.weight.data = torch.tensor([[-1.0, 0], [1, 0], [0, 0]])
    audit = audited(task(class_names=["well", "ill", "dead"]), model=model)
    assert "the class “dead”, for lack of test rows" in audit.answers[0].untested
    with pytest.raises(ThresholdError, match="“dead” has no test row"):
        audit.require(min_robust_accuracy=0.9)


def test_repeats_of_training_rows_are_left_out_of_an_audit():
    data = task()
    mixed = replace(data, x_test=torch.cat([data.x_test[:200], data.x_train[200:300], data.x_test[300:]]))
    assert audited(mixed).evaluation.n_samples == 230


@pytest.mark.parametrize("thresholds", [{}, {"min_robust_accuracy": 90}, {"min_certified_accuracy": np.nan}])
def test_a_threshold_is_a_fraction(thresholds):
    with pytest.raises(InputError):
        audited(task(8, 8)).require(**thresholds)


def test_a_table_of_categories_is_audited_for_theft_and_a_study_does_not_rank_it(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    cells = RANDOM.choice(list("abcd"), (400, 5))
    rows = [",".join([*row, "yes" if row[0] < "c" and row[1] != "a" else "no"]) for row in cells]
    Path("t.csv").write_text("\n".join(["p,q,r,s,t,label", *rows]))
    data = bq.load_data("t.csv")
    model = bq.models.reuploading(data, n_layers=2)
    bq.train(model, data, epochs=10, learning_rate=0.1)
    bq.save(model, "m")
    with pytest.raises(SystemExit) as end:
        main(["audit", "m", "t.csv", "--min-robust-accuracy", "0.5", "--out", "report"])
    out = capsys.readouterr().out
    assert (end.value.code, "fooled? Not tested." in out, "stolen? Yes" in out) == (1, True, True)
    Path("s.toml").write_text('data.t.source = "t.csv"\nmodels.fourier = {}\nthreats.small.eps = 0.1')
    study = bq.run_study("s.toml", "out", workers=1)
    assert (study.failures, study.ranking("t", "small", "robust_accuracy")) == ((), {})
    assert "Nothing could be changed" in study.warnings[0].text
