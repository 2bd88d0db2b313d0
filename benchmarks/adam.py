"""Whether a user would notice `torch.optim.Adam` in place of `training.Adam`.

Run `python -m benchmarks.adam`. Each time is that of a whole fresh process, imports included, because
torch's optimiser pays its extra cost once per process.
"""

import argparse
import subprocess
import sys
import tempfile
from functools import partial

from benchmarks.timing import median_seconds

# Both replace the class that `train` builds by default, so the two processes differ in nothing else.
SETUP = "import torch, bulwarq.training.optimizers as optimizers; optimizers.Adam = {}\n"
OPTIMIZERS = {"training.Adam": "optimizers.Adam", "torch.optim.Adam": "torch.optim.Adam"}
JOBS = {
    "A first epoch on iris": (
        "import bulwarq as bq; data = bq.load_data('iris')\n"
        "bq.train(bq.models.reuploading(data), data, epochs=1, progress=False)"
    ),
    "`bulwarq train iris`": (
        "import sys, bulwarq.cli; sys.argv[1:] = ['train', 'iris', '-o', 'iris.bq']\n"
        "sys.exit(bulwarq.cli.main())"
    ),
}


def run(code):
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-c", code], cwd=folder, check=True, stdout=subprocess.DEVNULL)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--repeats", type=int, default=5, help="timed processes, after one to warm the caches"
    )
    parser.add_argument("--untimed", action="store_true", help="only check that each job runs")
    options = parser.parse_args()
    print("| Median seconds |", " | ".join(OPTIMIZERS), "|\n|---|---|---|")
    for name, job in JOBS.items():
        calls = [partial(run, SETUP.format(optimizer) + job) for optimizer in OPTIMIZERS.values()]
        if options.untimed:
            for call in calls:
                call()
            cells = ["ran"] * len(calls)
        else:
            cells = [f"{median_seconds(call, budget=0, at_least=options.repeats):.2f}" for call in calls]
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
