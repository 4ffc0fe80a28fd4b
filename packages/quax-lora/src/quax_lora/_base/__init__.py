"""What the Value types are built from."""
