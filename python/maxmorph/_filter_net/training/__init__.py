"""Training of a `FilterNet`, written once over NumPy and CuPy arrays."""
