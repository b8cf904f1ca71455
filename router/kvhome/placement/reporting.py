"""When a reply with no count of cached tokens means zero, which depends on the engine and API."""

from kvhome.prompt.api import Api

# SGLang's one flag turns its counts on for all of these. Responses counts without any flag.
SGLANG_FLAG_COVERS = (Api.CHAT, Api.COMPLETIONS, Api.MESSAGES)


class Reporting:
    """Of one node. SGLang leaves a zero out, and so do older releases of vLLM."""

    def __init__(self) -> None:
        # For each API on which the engine is known to count, the node's epoch when it last did.
        self._counted_in: dict[Api, int] = {}
        self._states_zero: set[Api] = set()

    def note(self, api: Api, cached_tokens: int, engine: str | None, epoch: int) -> None:
        if self._counted_in.get(api) != epoch:
            shared = engine == "sglang" and api in SGLANG_FLAG_COVERS
            self._counted_in |= dict.fromkeys(SGLANG_FLAG_COVERS if shared else (api,), epoch)
        if not cached_tokens and engine == "vllm":
            self._states_zero.add(api)

    def silence_is_zero(self, api: Api, epoch: int, expects_hit: bool) -> bool:
        """An engine may have been restarted without its flag, so then it has to count again."""
        if api not in self._counted_in or api in self._states_zero:
            return False
        return self._counted_in[api] == epoch or not expects_hit
