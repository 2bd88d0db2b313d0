"""Running NumPy code on torch tensors, so that it can be traced."""
