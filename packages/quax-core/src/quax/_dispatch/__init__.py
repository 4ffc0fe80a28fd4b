"""The trace, its tracers, and the tables of rules and handlers that it consults."""
