"""Public functions: attention, diagonal matrices, pruning and files."""
