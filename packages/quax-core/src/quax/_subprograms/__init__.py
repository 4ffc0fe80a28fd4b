"""Carrying Values into jaxprs that take only arrays, and out again."""
