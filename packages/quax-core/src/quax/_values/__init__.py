"""The Value classes and their hooks, their leaves, and checks on what they return."""
