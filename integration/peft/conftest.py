import jax

# The models are tiny, so compiling takes far longer than running.
jax.config.update("jax_disable_most_optimizations", True)
