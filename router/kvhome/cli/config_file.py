"""Where a command's settings come from, after its flags: `KVHOME_*`, then the YAML file."""

import os
from collections.abc import Callable, Iterator
from dataclasses import fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args

from cyclopts import App, Argument, ArgumentCollection
from cyclopts.config import Dict, Env

from kvhome.app.settings import Settings
from kvhome.errors import UserError
from kvhome.plumbing.yaml_file import convert, load_yaml

# Kubernetes sets variables such as KVHOME_PORT, so only a near miss is taken for a slip.
LIKENESS = 0.85


def _config_file(app: App, commands: tuple[str, ...], arguments: ArgumentCollection) -> None:
    by_key = {argument.name.removeprefix("--"): argument for argument in arguments}
    for token in arguments["--config"].tokens:
        path, given = _expanded(token.value, "--config"), {}
        for written, value in (load_yaml(path, dict[str, Any] | None) or {}).items():
            if (key := written.replace("_", "-")) not in by_key:
                raise UserError(f"{path}: there is no setting {key!r}")
            if value:
                given[key] = _as_flag(value, by_key[key], f"{path}: {key}")
        Dict(given, use_commands_as_keys=False, source=str(path))(app, commands, arguments)


def _as_flag(written: Any, argument: Argument, where: str) -> str | list[str]:
    value: str | list[str] = convert(written, str | list[str], where)
    if isinstance(value, str):
        is_path = Path in (argument.hint, *get_args(argument.hint))
        return str(_expanded(value, where)) if is_path else value
    if argument.name == "--etcd":
        return ",".join(value)
    if not argument.token_count()[1]:
        raise UserError(f"{where} takes one value, not a list")
    return value


def _expanded(path: str, where: str) -> Path:
    try:
        return Path(path).expanduser()
    except RuntimeError:
        fault = f"{path.partition('/')[0]!r} is no user's home; for your own, start with ~/"
        raise UserError(f"{where}: {fault}") from None


def misspelt_variables() -> Iterator[tuple[str, str]]:
    """Each `KVHOME_*` variable that is no setting, with the setting that it resembles."""
    known = [each.name.upper() for each in fields(Settings)]
    for variable in os.environ:
        name = variable.removeprefix("KVHOME_")
        if name != variable and name not in known:
            for meant in get_close_matches(name, known, 1, LIKENESS):
                yield variable, f"KVHOME_{meant}"


SOURCES: list[Callable[..., object]] = [Env("KVHOME_", command=False), _config_file]
