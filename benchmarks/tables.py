"""Default settings against logistic regression on public tables, on the same splits.

python -m benchmarks.tables FOLDER [--seeds 5]
"""

import argparse
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, balanced_accuracy_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import bulwarq as bq
from bulwarq.data.scored_rows import without_repeats

TABLES = {
    "iris.data": {},
    "wine.data": {},
    "breast-cancer-wisconsin.data": {"label": -1, "ignore": 0},
    "banknote_authentication.csv": {},
    "penguins.csv": {"label": "species"},
    "winequality-red.csv": {},
    "Raisin_Dataset.xlsx": {},
}


def accuracies(path, options, seed):
    """Return, in percent, our accuracy and our mean over classes, and then those of logistic regression."""
    data = bq.load_data(path, seed=seed, **options)
    model = bq.models.reuploading(data, seed=seed)
    balanced = bq.train(model, data, seed=seed, progress=False).balanced
    regression = LogisticRegression(max_iter=1000, class_weight="balanced" if balanced else None)
    peer = make_pipeline(StandardScaler(), regression).fit(data.x_train, data.y_train)
    scored, _ = without_repeats(data)
    x, y = scored.x_test, scored.y_test
    answers = model(x).argmax(1), peer.predict(x)
    return [100 * score(y, own) for own in answers for score in (accuracy_score, balanced_accuracy_score)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help=f"holds {', '.join(TABLES)}")
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    print("| Table | Bulwarq | Logistic regression | Difference at the worst seed |")
    print("|---|---|---|---|")
    for name, options in TABLES.items():
        runs = np.array(
            [accuracies(arguments.folder / name, options, seed) for seed in range(arguments.seeds)]
        )
        ours, ours_by_class, peer, peer_by_class = runs.mean(0)
        worst, worst_by_class = (runs[:, :2] - runs[:, 2:]).min(0)
        print(
            f"| `{name}` | {ours:.1f} / {ours_by_class:.1f} | {peer:.1f} / {peer_by_class:.1f} "
            f"| {worst:+.1f} / {worst_by_class:+.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
