"""The `maxmorph` command."""

from maxmorph.cli.app import main

__all__ = ["main"]
