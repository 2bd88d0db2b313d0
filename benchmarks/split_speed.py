"""What splitting costs: python -m benchmarks.split_speed FOLDER, which holds kmnist/."""

import sys

import bulwarq as bq
from benchmarks.split_tasks import print_table, task
from benchmarks.timing import median_seconds


def epoch_seconds(model, data, epochs):
    return median_seconds(lambda: bq.train(model, data, epochs=epochs, progress=False)) / epochs


def count_circuits(folder):
    """Count what a device is sent: all of sealed's training, and one of STIQ's epochs on ten rows."""
    data, device = task(folder, "KMNIST", 0), bq.backends.by_name("aer", shots=16)
    bq.train_split(data, backends=device)
    sealed = device.spent.circuits
    x, y = data.x_train[:10], data.y_train[:10]
    stiq = bq.train_split(data, "stiq", epochs=1)
    stiq.on(device).loss(x, y).backward()
    a_row = (device.spent.circuits - sealed) // len(x)
    total = a_row * len(data.x_train) * stiq.schedule().epochs
    print(f"Sealed: {sealed:,} circuits.")
    print(f"STIQ: {a_row} a row per epoch, {total:,} in all: {total / sealed:,.0f}x.")


def main(folder):
    count_circuits(folder)
    data, rows = task(folder, "KMNIST", 0), []
    for n_qubits, epochs in ((4, 20), (8, 10), (12, 1)):
        models = (
            bq.models.hybrid(data, n_qubits=n_qubits),
            bq.train_split(data, "stiq", n_qubits=n_qubits, epochs=1),
        )
        one, two = (epoch_seconds(model, data, epochs) for model in models)
        rows.append([n_qubits, f"{1000 * one:.1f}", f"{1000 * two:.1f}", f"{two / one:.2f}x"])
    print_table(["Qubits", "One model, ms an epoch", "STIQ pair, ms an epoch", "Ratio"], rows)


if __name__ == "__main__":
    main(sys.argv[1])
