"""TensorCircuit-NG on JAX: strongly entangling layers scanned, vectorised over the batch and compiled."""

import jax
import jax.numpy as jnp
import tensorcircuit as tc


def prepare(case, angles, start):
    # Each form takes long to compile, so double precision, the same program on twice the bytes, is left out.
    if case.dtype != "float32" or not case.entangling_layers or start is not None:
        return None
    tc.set_backend("jax")
    n, angles = case.n_qubits, jnp.asarray(angles)
    period = n - 1  # the CNOT rings repeat, so a scan over whole periods keeps compilation short
    n_scanned = case.entangling_layers // period * period

    def apply_layers(state, layers):
        for reach, layer in enumerate(layers, start=1):
            circuit = tc.Circuit(n, inputs=state)
            for qubit, (phi, theta, omega) in enumerate(layer):
                # Rot but for a global phase. Three separate rotations compile to twice the matrix products.
                circuit.u(qubit, theta=theta, phi=omega, lbd=phi)
            for qubit in range(n):
                circuit.cnot(qubit, (qubit + reach) % n)
            state = circuit.state()
        return state, None

    def value(angles):
        layers, state = angles.reshape(-1, n, 3), tc.Circuit(n).state()
        state, _ = jax.lax.scan(apply_layers, state, layers[:n_scanned].reshape(-1, period, n, 3))
        state, _ = apply_layers(state, layers[n_scanned:])
        circuit = tc.Circuit(n, inputs=state)
        return sum(circuit.expectation_ps(z=[qubit]).real for qubit in case.measured)

    one_row = jax.value_and_grad(value) if case.gradient else lambda angles: (value(angles), None)
    batch = jax.jit(jax.vmap(one_row)).lower(angles).compile()
    return lambda: jax.block_until_ready(batch(angles))
