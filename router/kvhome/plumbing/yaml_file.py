"""Reading a YAML file that may hold keys, so that no error quotes it."""

import re
from pathlib import Path
from typing import Any

import msgspec
import yaml

from kvhome.errors import UserError

# PyYAML quotes punctuation, which helps, and names from the file, which may be part of a key.
QUOTED_NAME = re.compile(r" '\w[^']*'")


class _Loader(yaml.BaseLoader):
    """Scalars stay text until their field's type is known: a key of 007 is not the number 7."""

    def construct_scalar(self, node: Any) -> Any:
        plain_nothing = node.style is None and node.value in ("", "~", "null")
        return None if plain_nothing else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if (name := str(key.value)) in seen:
                raise yaml.MarkedYAMLError(
                    problem="a key is given twice", problem_mark=key.start_mark
                )
            seen.add(name)
        return super().construct_mapping(node, deep)


def load_yaml(path: Path, shape: Any) -> Any:
    try:
        loaded = yaml.load(path.read_bytes(), _Loader)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = QUOTED_NAME.sub("", error.problem or "")
        raise UserError(f"{path}:{line}: not valid YAML: {cause}") from None
    except yaml.YAMLError:
        raise UserError(f"{path} is not UTF-8 text") from None
    return convert(loaded, shape, str(path))


def convert(value: Any, shape: Any, where: str) -> Any:
    """For one entry of a mapping at a time, since msgspec's errors do not name the key."""
    try:
        return msgspec.convert(value, shape, strict=False)
    except msgspec.ValidationError as error:
        raise UserError(f"{where}: {error}") from None
