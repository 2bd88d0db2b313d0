"""Whole grids of experiments from one file, on local processes or a Dask cluster."""

from bulwarq.study.runner import run_study

__all__ = ["run_study"]
