"""Finds the subcommands, runs one, and turns a `UserError` into one line."""

import os
import sys
from importlib.metadata import entry_points

from cyclopts import App, Parameter

from kvhome.errors import UserError


def build_app() -> App:
    app = App(
        name="kvhome",
        help="A cache-affinity router for LLM fleets.",
        default_parameter=Parameter(negative=()),
    )
    for command in entry_points(group="kvhome.commands"):
        app.command(command.value, name=command.name)  # imported only if it is run
    return app


def main() -> None:
    try:
        build_app()()
    except UserError as error:
        sys.exit(f"kvhome: {error}")
    except BrokenPipeError:  # as in `| head`; Python would complain again when it flushes
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
