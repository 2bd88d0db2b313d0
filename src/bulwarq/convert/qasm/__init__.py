"""OpenQASM 2 and 3, as Qiskit, Braket, PennyLane and tket write it."""
