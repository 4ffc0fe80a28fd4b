"""Features that rest on experimental parts of JAX."""
