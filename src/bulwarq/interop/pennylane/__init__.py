"""Importing from PennyLane, and the device `bulwarq.qubit`."""
