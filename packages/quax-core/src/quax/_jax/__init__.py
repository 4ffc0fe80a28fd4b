"""What Quax assumes of JAX and Equinox: private names, versions and primitives."""
