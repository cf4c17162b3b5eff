"""Helpers that do not depend on arrays' devices or on models."""
