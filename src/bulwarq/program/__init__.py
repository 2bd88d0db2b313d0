"""A model's classical arithmetic as plain data: how it is traced, listed, run and shown to be affine."""
