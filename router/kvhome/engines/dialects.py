"""The engines that kvhome knows. One that is neither is spoken to as the first is."""

from functools import cache

from kvhome.engines.sglang import SGLANG
from kvhome.engines.vllm import VLLM
from kvhome.prompt.api import Api
from kvhome.prompt.body import ControlFields

DIALECTS = VLLM, SGLANG


@cache
def control_fields(api: Api | None = None) -> ControlFields:
    """Of every dialect, since a body is read before its node is chosen. Unknown fields pass."""
    refused = {name for each in DIALECTS for name in each.refused_fields}
    if api is Api.RESPONSES:
        refused.update(*(each.refused_on_responses for each in DIALECTS))
    removed = {name for each in DIALECTS for name in each.removed_fields}
    return ControlFields(tuple(sorted(refused)), tuple(sorted(removed)))
