"""The table of operations against torch itself, and its word on what is affine."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from bulwarq.program.compaction import compact
from bulwarq.program.dependence import Dependences
from bulwarq.program.listing import INPUT
from bulwarq.program.operations import OPERATIONS
from bulwarq.program.runner import Program
from bulwarq.program.tracer import Tracer
from tests.program.functions import FUNCTIONS, IMAGE, W

X = 0.05 + 0.9 * torch.rand(3, 1, 2, 4, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
PICKS = torch.tensor([2, 0])


def overwritten(x):
    y = x.clone()
    y[0, 0, 1], y[0, 1, :, PICKS] = 0.3, 2 * x[0, 0, :, :2]
    y[0, 1, 0] = x[0, 0, 0, 0]
    return y


AFFINE = {
    "where": lambda x: torch.where(IMAGE > 0, x, 2 * x.mT).masked_fill(IMAGE > 0.9, 3),
    "writes": overwritten,
    "indices": lambda x: x.index_add(2, PICKS, x[:, :, :2]).index_copy(3, PICKS, x[..., 2:]),
    "addmm": lambda x: torch.addmm(x[0, 0], x[0, 1], IMAGE[0, 0], beta=2, alpha=3),
    "sparse": lambda x: IMAGE[0, 0].to_sparse() @ x[0, 0],
    "repeats": lambda x: x.repeat_interleave(torch.tensor([1, 2]), 1).tile(2),
    "pooling": lambda x: F.adaptive_avg_pool1d(x[0], 3) + F.avg_pool1d(x[0], 2, 1),
    "a curved constant": lambda x: torch.cat([x.flatten(), W])[32:].sin() * x.flatten(),
    "hardswish of a weight": lambda x: F.hardswish(IMAGE) * x,
    "smoothed": lambda x: F.interpolate(x, 3, mode="bilinear", antialias=True),
    **{mode: lambda x, m=mode: F.pad(x, (1, 2, 0, 1), m) for mode in ("reflect", "replicate", "circular")},
    **{mode: lambda x, m=mode: F.interpolate(x, 5, mode=m) for mode in ("bicubic", "nearest-exact", "area")},
    **{f"{mode} 1": lambda x, m=mode: F.interpolate(x[0], 5, mode=m) for mode in ("linear", "nearest")},
}
EVERY = {**FUNCTIONS, "hardswish": F.hardswish, **{f"affine {name}": f for name, f in AFFINE.items()}}


def traced(function):
    tracer = Tracer(sample := X[0].clone(), {})
    with tracer.watching():
        output = function(sample)
    listing, constants = compact(tracer, tracer.tags(output))
    program = Program(listing).double()
    program.constants.copy_(constants)
    return program


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("name", EVERY)
def test_a_program_gives_what_torch_does_and_is_affine_if_it_says_so(name):
    listing = (program := traced(EVERY[name])).listing

    def run(x):
        return program.evaluate(listing.result, {INPUT: x.flatten(1)})

    assert_close(run(X), torch.stack([EVERY[name](x).flatten().double() for x in X]))
    if Dependences(listing).of(listing.result).curve:
        assert not name.startswith("affine")
    else:
        assert_close(run(9 * X[:1] - 8 * X[1:2]), 9 * run(X[:1]) - 8 * run(X[1:2]))


def test_those_functions_use_the_whole_table_and_nothing_else():
    used = {step.operation for f in [*FUNCTIONS.values(), F.hardswish] for step in traced(f).listing.steps}
    assert used == OPERATIONS.keys()
