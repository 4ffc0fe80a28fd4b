"""Solves and eigenpairs. JAX hands the matrix to the host, which factorises it."""
