"""Reads the YAML file of prices."""

import re
from pathlib import Path
from typing import Annotated, Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import msgspec
import yaml

from kvhome.errors import UserError
from kvhome.insight.prices import Hours, Prices, Tariff

HOURS = re.compile(
    r"([01]?\d|2[0-3]):([0-5]\d) *[-\N{EN DASH}] *([01]?\d|2[0-3]|24(?=:00)):([0-5]\d)"
)


class _File(msgspec.Struct, forbid_unknown_fields=True):
    models: Annotated[dict[str, Any], msgspec.Meta(min_length=1)]
    currency: Annotated[str, msgspec.Meta(pattern="^[A-Za-z]{3}$")] = "USD"
    time_zone: str | None = None
    peak_hours: list[str] | str = []


class _TextLoader(yaml.BaseLoader):
    """Leaves every scalar as text, so that a model named `3.10` keeps its name."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            names = [key.value for key, _ in node.value]
            raise ValueError(f"{max(names, key=names.count)!r} is given twice")
        return mapping


def load_prices(path: Path) -> Prices:
    try:
        file = msgspec.convert(yaml.load(path.read_bytes(), _TextLoader), _File)
        models = {name: _tariff(name, fields) for name, fields in file.models.items()}
        spans = [file.peak_hours] if isinstance(file.peak_hours, str) else file.peak_hours
        if any(each.off_peak for each in models.values()) and not (spans and file.time_zone):
            raise ValueError("`off_peak` prices need `peak_hours` and a `time_zone`")
        zone = _zone(file.time_zone) if file.time_zone else None
        return Prices(models, file.currency.upper(), zone, tuple(map(_hours, spans)))
    except OSError as error:
        raise UserError(f"cannot read the prices in {path}: {error.strerror}") from None
    except (ValueError, yaml.YAMLError, msgspec.ValidationError) as error:
        raise UserError(f"prices in {path}: {' '.join(str(error).split())}") from None


def _tariff(model: str, fields: Any) -> Tariff:
    try:
        return msgspec.convert(fields, Tariff, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"model {model!r}: {error}") from None


def _zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(f"{name!r} is not a time zone, such as Europe/Paris") from None


def _hours(span: str) -> Hours:
    if not (found := HOURS.fullmatch(span)):
        raise ValueError(f"{span!r} is not a span of hours, such as 08:30-18:00")
    start_hour, start_minute, end_hour, end_minute = map(int, found.groups())
    return Hours(start_hour * 60 + start_minute, end_hour * 60 + end_minute)
