"""What is known of an array while tracing, and the huge fills that stay lazy."""
