"""Maxout filters and their kernels."""
