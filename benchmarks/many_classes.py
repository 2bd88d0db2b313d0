"""Test accuracy of the default models on many well-separated classes, beside logistic regression.

python -m benchmarks.many_classes
"""

import argparse
from itertools import product

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression

import bulwarq as bq

MODELS = ("reuploading", "amplitude", "hybrid", "sealed")
SPREADS = {8: 2.8, 16: 1.6, 32: 1.05}  # of the centres, by features: each leaves a few percent of overlap
TRAINING_ROWS, TEST_ROWS = 30, 20  # per class


def clouds(n_classes, n_features, seed):
    """Return a Gaussian cloud of unit deviation around a random centre for each class."""
    rng, cut = np.random.default_rng(seed), n_classes * TRAINING_ROWS
    y = np.arange(n_classes * (TRAINING_ROWS + TEST_ROWS)) % n_classes
    centres = rng.normal(0, SPREADS[n_features], (n_classes, n_features))
    x = centres[y] + rng.normal(size=(len(y), n_features))
    return bq.Dataset.from_arrays(x[:cut], y[:cut], x[cut:], y[cut:])


def accuracy(name, data, seed):
    if name == "sealed":
        model = bq.train_split(data, seed=seed, progress=False)
    else:
        model = getattr(bq.models, name)(data, seed=seed)
        bq.train(model, data, seed=seed, progress=False)
    with torch.no_grad():
        return (model(data.x_test).argmax(1) == data.y_test).double().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--classes", type=int, nargs="+", default=[30, 100])
    parser.add_argument("--features", type=int, nargs="+", choices=SPREADS, default=list(SPREADS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[100, 101])
    given = parser.parse_args()
    print("| Classes | Features |", " | ".join(MODELS), "| Logistic regression |\n" + "|---" * 7 + "|")
    for n_classes, n_features in product(given.classes, given.features):
        scores = []
        for seed in given.seeds:
            data = clouds(n_classes, n_features, seed)
            peer = LogisticRegression(max_iter=1000).fit(data.x_train, data.y_train)
            scores.append(
                [*(accuracy(name, data, seed) for name in MODELS), peer.score(data.x_test, data.y_test)]
            )
        means = " | ".join(f"{score:.3f}" for score in np.mean(scores, 0))
        print(f"| {n_classes} | {n_features} | {means} |", flush=True)


if __name__ == "__main__":
    main()
