"""Small, complete types to read, and to test the core with."""
