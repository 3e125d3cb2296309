"""The `hotshoe` command. Its flags and output are public; this package is not."""

from hotshoe.cli.app import main

__all__ = ["main"]
