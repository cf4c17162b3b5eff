"""Development scripts, which are no part of the package."""
