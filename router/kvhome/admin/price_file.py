"""Reads the YAML file of prices."""

import re
from pathlib import Path
from typing import Annotated, Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import msgspec

from kvhome.errors import UserError
from kvhome.insight.prices import Hours, Prices, Tariff
from kvhome.plumbing.yaml_file import load_yaml

EXAMPLE = "{hit: 0.30, miss: 3.00, output: 15.00}"
HOURS = re.compile(
    r"([01]?\d|2[0-3]):([0-5]\d) *[-\N{EN DASH}] *([01]?\d|2[0-3]|24(?=:00)):([0-5]\d)"
)


class _File(msgspec.Struct, forbid_unknown_fields=True):
    models: Annotated[dict[str, Any], msgspec.Meta(min_length=1)]
    currency: str = "USD"
    time_zone: str | None = None
    peak_hours: list[str] | str = []


def load_prices(path: Path) -> Prices:
    file = load_yaml(path, _File | None)
    if file is None:
        raise UserError(f"{path} is empty; it needs `models`")
    spans = [file.peak_hours] if isinstance(file.peak_hours, str) else file.peak_hours
    try:
        models = {name: _tariff(name, fields) for name, fields in file.models.items()}
        if any(each.off_peak for each in models.values()) and not (spans and file.time_zone):
            raise ValueError("`off_peak` prices need `peak_hours` and a `time_zone`")
        if not re.fullmatch("[A-Za-z]{3}", file.currency):
            raise ValueError(f"currency {file.currency!r} is not a three-letter code, such as EUR")
        zone = _zone(file.time_zone) if file.time_zone else None
        return Prices(models, file.currency.upper(), zone, tuple(map(_hours, spans)))
    except ValueError as error:
        raise UserError(f"{path}: {error}") from None


def _tariff(model: str, fields: Any) -> Tariff:
    try:
        return msgspec.convert(fields, Tariff, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"model {model!r}: {error}. Write it as {EXAMPLE}") from None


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
