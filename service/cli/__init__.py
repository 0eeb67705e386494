"""The `dimprobe` command. Commands import what they need when they run, so that `--help` is quick."""

from service.cli.group import main

__all__ = ["main"]
