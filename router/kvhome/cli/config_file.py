"""Where a command's settings come from, after its flags: `KVHOME_*`, then the YAML file."""

from collections.abc import Callable
from pathlib import Path

from cyclopts import App, ArgumentCollection
from cyclopts.config import Dict, Env

from kvhome.errors import UserError
from kvhome.yaml_file import load_yaml

Values = dict[str, str | list[str] | None]


def _config_file(app: App, commands: tuple[str, ...], arguments: ArgumentCollection) -> None:
    by_flag = {argument.name: argument for argument in arguments}
    for token in arguments["--config"].tokens:
        path = Path(token.value).expanduser()
        values: Values = load_yaml(path, Values | None) or {}
        given = {key.replace("_", "-"): value for key, value in values.items() if value}
        for key, value in given.items():
            if f"--{key}" not in by_flag:
                raise UserError(f"{path}: there is no setting {key!r}")
            if isinstance(value, list) and not by_flag[f"--{key}"].token_count()[1]:
                raise UserError(f"{path}: {key} takes one value, not a list")
        Dict(given, use_commands_as_keys=False, source=str(path))(app, commands, arguments)


SOURCES: list[Callable[..., object]] = [Env("KVHOME_", command=False), _config_file]
