"""Turns a request's fields into those of a request for a single token."""

from collections.abc import Mapping

from kvhome.prompt.api import Api

# What would store a response, multiply the work, or clash with a limit of one token.
NOT_REPEATED = (
    *("store", "background", "n", "best_of", "use_beam_search", "min_tokens"),
    *("max_completion_tokens", "request_id", "echo", "prompt_logprobs", "stream", "stream_options"),
)


def for_one_token(api: Api, fields: Mapping[str, object]) -> dict[str, object]:
    """It is not streamed, and leaves no stored response behind."""
    kept = {name: value for name, value in fields.items() if name not in NOT_REPEATED}
    if api is Api.RESPONSES:
        return kept | {"max_output_tokens": 1, "store": False}
    return kept | {"max_tokens": 1}
