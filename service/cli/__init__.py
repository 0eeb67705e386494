"""The `dimprobe` command."""

from service.cli.group import main

__all__ = ["main"]
