"""Importing from sQUlearn."""
