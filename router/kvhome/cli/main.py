"""Finds the subcommands, runs one, and turns a `UserError` into one line."""

import os
import sys
from importlib.metadata import entry_points

from cyclopts import App, Parameter

from kvhome.errors import UserError


def build_app(wanted: str = "") -> App:
    app = App(
        name="kvhome",
        help="A cache-affinity router for LLM fleets.",
        default_parameter=Parameter(negative=()),
    )
    commands = entry_points(group="kvhome.commands")
    # To run one, only it is imported. To list them, each must say what it does.
    for command in commands.select(name=wanted) or commands:
        app.command(command.load(), name=command.name)
    return app


def main() -> None:
    try:
        build_app("".join(sys.argv[1:2]))()
    except UserError as error:
        sys.exit(f"kvhome: {error}")
    except BrokenPipeError:  # as in `| head`; Python would complain again when it flushes
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
