"""Seeded randomness that leaves the user's own generators as they were."""

from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral

import torch

from bulwarq.errors import InputError


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch's generators for the CPU and a CUDA `device` inside the block, and then restore them."""
    if not isinstance(seed, Integral) or not 0 <= int(seed) < 2**64:
        raise InputError(f"seed is {seed!r}, but must be a whole number from 0 to 2^64 - 1.")
    gpus = [device.index] if device is not None and device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[i] for i in gpus)):
            generator.manual_seed(int(seed))
        yield
