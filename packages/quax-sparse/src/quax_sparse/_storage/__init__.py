"""What a `BCOO` holds, and the work behind its methods and hooks."""
