"""Importing from Qiskit and Qiskit Machine Learning."""
