"""Tiny seeded data sets that any sound model can learn."""

import torch

import bulwarq as bq


def blobs(shape=(5,), n_classes=3, n_rows=96, bounds=None, **names):
    """Return a cloud of points in [0, 1] around a centre for each class."""
    generator = torch.Generator().manual_seed(0)
    y = torch.arange(2 * n_rows) % n_classes
    centres = torch.rand(n_classes, *shape, generator=generator)
    x = (centres[y] + 0.04 * torch.randn(len(y), *shape, generator=generator)).clamp(0, 1)
    return bq.Dataset.from_arrays(x[:n_rows], y[:n_rows], x[n_rows:], y[n_rows:], bounds=bounds, **names)


def state_clusters(n_qubits=3, n_classes=3, n_rows=96):
    """Return complex states near a centre for each class, each with a global phase of its own."""
    generator, size = torch.Generator().manual_seed(0), 2**n_qubits
    y = torch.arange(2 * n_rows) % n_classes
    centres = torch.randn(n_classes, size, dtype=torch.cfloat, generator=generator)
    x = centres[y] + 0.1 * torch.randn(len(y), size, dtype=torch.cfloat, generator=generator)
    x = x / x.norm(dim=1, keepdim=True) * torch.exp(7j * torch.rand(len(y), 1, generator=generator))
    return bq.Dataset.from_arrays(x[:n_rows], y[:n_rows], x[n_rows:], y[n_rows:])


def with_a_rare_class():
    """Return two overlapping clouds, of which class 1 holds one row in 25."""
    y = (torch.arange(1500) % 25 == 0).long()
    x = torch.randn(len(y), 3, generator=torch.Generator().manual_seed(0))
    x[:, 1] += 2 * y
    return bq.Dataset.from_arrays(x[:500], y[:500], x[500:], y[500:])


def accuracy(model, x, y):
    with torch.no_grad():
        return (model(x).argmax(1) == y).double().mean().item()


def same_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def clustered_states(n_qubits=3):
    """Two classes of complex states, each scattered around a random one."""
    generator, y = torch.Generator().manual_seed(0), torch.arange(100) % 2
    centres, noise = (torch.randn(n, 2**n_qubits, dtype=torch.cfloat, generator=generator) for n in (2, 100))
    x = torch.nn.functional.normalize(centres[y] + 0.4 * noise, dim=1)
    return bq.Dataset.from_arrays(x[:60], y[:60], x[60:], y[60:])
