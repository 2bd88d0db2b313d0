"""`bulwarq calibrate`: fit a model's head to noisy backends once, for `predict`, `audit` and `serve`."""

import bulwarq as bq
from bulwarq.arguments import given
from bulwarq.cli import options
from bulwarq.cli.console import say
from bulwarq.errors import InputError, UnsupportedError
from bulwarq.output.files import MODEL_FILE, check_outputs


def calibrate(
    model: options.ModelFile,
    data: options.Data,
    output: options.Output,
    seed: options.Seed = 0,
    label: options.Label = None,
    ignore: options.Ignore = None,
    decimal: options.Decimal = None,
    encoding: options.Encoding = None,
    backend: options.Backends = None,
    shots: options.Shots = None,
    budget: options.Budget = None,
    allow_same_provider: options.AllowSameProvider = False,
) -> None:
    """Correct a split or hybrid model for the noise of its backends."""
    check_outputs({output: MODEL_FILE}, [model, data])

    from bulwarq.cli.placement import placed, say_spending
    from bulwarq.cli.trained_model import read

    view = placed(bq.load(model), backend, shots, budget, allow_same_provider, seed)
    declared = view.declaration()
    if declared.calibrate is None:
        raise UnsupportedError(
            f"{model} is a {view.kind} model, which has no head to calibrate. Train it on the backend "
            "instead, with train --from."
        )
    if not any(each.noisy for each in declared.backends):
        raise InputError(
            "No backend named is noisy, so there is nothing to correct. Name one with --backend."
        )
    reading = given(label=label, ignore=ignore, decimal=decimal, encoding=encoding)
    declared.calibrate(read(data, **reading, like=view.schema, stratify=False))
    bq.save(view, output)
    say_spending(view)
    say(f"Saved {output}. Name the same backends, in the same order, when you use it.")
