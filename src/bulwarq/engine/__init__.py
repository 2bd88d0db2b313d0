"""Exact simulation of circuits.

`fast`, `cuda` and `portable` offer the same two functions, `expectations` and `states`, and trust their
arguments: `bulwarq.Simulator` checks them, and reduces large angles. None is imported here, since two of
them load Numba.
"""
