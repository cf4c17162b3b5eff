"""`FilterNet`: model, inference and training."""
