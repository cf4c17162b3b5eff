"""The candidates of a `Restorer`, their training and their validation."""
