"""How fast `certify` decides states, and a QCNN's exact accuracy against infidelity, plain and hardened.

Run as `python -m benchmarks.states`. `--untimed` leaves out the timing, and `--validation` scores on training
rows that are held out, which is how the settings here were checked. The ceiling is what no classifier can
pass: of two rows with different labels whose threats overlap, at least one can be fooled.
"""

import argparse
import copy
import math

import torch
from scipy.optimize import linear_sum_assignment

import bulwarq as bq
from benchmarks.timing import median_seconds

THREAT = bq.Infidelity(0.05)
INFIDELITIES = 0, 0.01, 0.02, 0.05, 0.1, 0.2
EPOCHS = 20
N_VALIDATION = 200


def speed():
    data = bq.load_data("ising")
    x, y = torch.cat([data.x_train, data.x_test]), torch.cat([data.y_train, data.y_test])
    model = bq.models.qcnn(data)
    bq.train(model, data, epochs=2, progress=False)

    def decide():
        return bq.certify(model, x, y, THREAT, progress=False)

    print(decide())
    print(f"{len(x):,} rows of {model.circuit.n_qubits} qubits: {median_seconds(decide):.3f} s\n")


def ceiling(x, y, eps):
    """Return 1 less the most disjoint pairs of rows in conflict, as a fraction of the rows."""
    x = torch.nn.functional.normalize(x.to(torch.complex128))
    angles = (x[y == 0].conj() @ x[y == 1].T).abs().clamp(max=1).acos()
    conflicts = (angles < 2 * math.asin(eps**0.5)).numpy()
    return 1 - conflicts[linear_sum_assignment(conflicts, maximize=True)].sum() / len(x)


def hardening(name, validation):
    data = bq.load_data(name)
    if validation:
        x, y, n = data.x_train, data.y_train, N_VALIDATION
        data = bq.Dataset.from_arrays(x[n:], y[n:], x[:n], y[:n])
    plain = bq.models.qcnn(data)
    bq.train(plain, data, progress=False)
    longer, hardened = copy.deepcopy(plain), copy.deepcopy(plain)
    bq.train(longer, data, epochs=EPOCHS, progress=False)
    bq.train(hardened, data, defense=bq.defenses.Certified(THREAT), epochs=EPOCHS, progress=False)
    for title, model in (("plain", plain), ("plain, trained as long", longer), ("hardened", hardened)):
        proofs = [
            bq.certify(model, data.x_test, data.y_test, THREAT.with_eps(eps), progress=False)
            for eps in INFIDELITIES
        ]
        figures = " | ".join(f"{proof.certified_accuracy:.3f}" for proof in proofs)
        print(f"| {name} | {title} | {figures} | {sum(int(proof.undecided.sum()) for proof in proofs)} |")
    figures = " | ".join(f"{ceiling(data.x_test, data.y_test, eps):.3f}" for eps in INFIDELITIES)
    print(f"| {name} | ceiling | {figures} | |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--untimed", action="store_true")
    parser.add_argument("--validation", action="store_true")
    options = parser.parse_args()
    if not options.untimed:
        speed()
    print(f"| Data | QCNN | {' | '.join(map(str, INFIDELITIES))} | Undecided |")
    print("|---" * (len(INFIDELITIES) + 3) + "|")
    for name in ("ising", "cluster"):
        hardening(name, options.validation)


if __name__ == "__main__":
    main()
