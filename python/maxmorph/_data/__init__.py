"""Training data: image lists, labels and degradations."""
