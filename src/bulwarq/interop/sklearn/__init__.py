"""Importing from scikit-learn."""
