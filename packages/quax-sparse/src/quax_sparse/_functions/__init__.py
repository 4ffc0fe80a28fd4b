"""Public functions: attention, diagonal matrices, eigenpairs, pruning and files."""
