"""Direct solves. JAX hands the matrix to the host, where scipy factorises it."""
