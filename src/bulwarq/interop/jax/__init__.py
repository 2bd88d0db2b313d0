"""Importing JAX code that calls QNodes. JAX records it as a jaxpr, which is then replayed in torch."""
