"""An engine's token counts for one turn."""

from typing import NamedTuple


class Usage(NamedTuple):
    """None is a count that the engine did not report, which is not the same as zero."""

    # The whole prompt, cached tokens included.
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    # Of those not cached, how many the engine says it wrote to its cache.
    written_tokens: int | None = None
