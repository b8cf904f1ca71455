"""The checks that vLLM makes before it queues a request."""

from kvhome_workers.simulated.settings import EngineSettings
from kvhome_workers.simulated.wire.bodies import Body
from kvhome_workers.simulated.wire.errors import ApiError, out_of_range

DEFAULT_OUTPUT_TOKENS = 16  # OpenAI's default for completions; here for every API
MAX_SALT_CHARACTERS = 128


def served_model(settings: EngineSettings, body: Body) -> str:
    """The adapter that a request names, or else the model's first name."""
    if body.model and body.model in settings.lora:
        return body.model
    if body.model and body.model not in settings.model:
        aliases = ", ".join(settings.model)
        message = f"The model `{body.model}` does not exist. Valid aliases: {aliases}."
        raise ApiError(message, "model", 404, "NotFoundError")
    return settings.model[0]


def salt_problem(salt: str | None) -> str | None:
    if salt and (len(salt) > MAX_SALT_CHARACTERS or set(salt) & set("@/\\\0")):
        return f"cache_salt must be at most {MAX_SALT_CHARACTERS} characters, without @, / or \\"
    return None


def output_tokens(settings: EngineSettings, body: Body, prompt_tokens: int) -> int:
    """How long the reply will be, if the request fits the context."""
    limit, context = body.output_limit(), settings.context_tokens
    if limit is not None and limit < 1:
        raise out_of_range(f"max_tokens must be at least 1, got {limit}.", "max_tokens", limit)
    if not prompt_tokens:
        raise ApiError("The decoder prompt cannot be empty")
    preamble = f"This model's maximum context length is {context} tokens. However,"
    if prompt_tokens > context:
        message = (
            f"{preamble} your prompt contains at least {context + 1} input tokens, which exceeds "
            "this limit even without any output tokens. "
            "Please reduce the length of the input prompt."
        )
        raise out_of_range(message, "input_tokens", context + 1)
    if prompt_tokens + (limit or 1) > context:
        message = (
            f"{preamble} you requested {limit or 1} output tokens and your prompt contains "
            f"{prompt_tokens} input tokens, for a total of {prompt_tokens + (limit or 1)} tokens. "
            "Please reduce the length of the input prompt or the number of requested output tokens."
        )
        raise out_of_range(message, "input_tokens", prompt_tokens)
    if limit and body.ignore_eos:
        return limit
    natural = min(limit or DEFAULT_OUTPUT_TOKENS, settings.max_output_tokens)
    return min(max(natural, body.min_tokens or 0), limit or context - prompt_tokens)
