"""Devices, and dispatch on the array's library."""
