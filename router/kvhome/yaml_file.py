"""Reading a YAML file that may hold keys, so that no error quotes it."""

from pathlib import Path
from typing import Any

import msgspec
import yaml

from kvhome.errors import UserError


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
        return msgspec.convert(yaml.load(path.read_bytes(), _Loader), shape, strict=False)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = (error.problem or "").split(" '")[0].removesuffix(", but found")
        raise UserError(f"{path}:{line}: not valid YAML: {cause}") from None
    except yaml.YAMLError:
        raise UserError(f"{path} is not UTF-8 text") from None
    except msgspec.ValidationError as error:
        raise UserError(f"{path}: {error}") from None
