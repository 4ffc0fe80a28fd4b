"""Matrix Market files, which NumPy parses and scipy formats."""

from .reading import read_matrix_market
from .writing import write_matrix_market

__all__ = ["read_matrix_market", "write_matrix_market"]
