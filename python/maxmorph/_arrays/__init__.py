"""Array rules: validation, axes, dtypes and the data range."""
