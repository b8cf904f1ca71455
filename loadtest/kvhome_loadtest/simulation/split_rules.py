"""When other routers split a turn. Each is told how much of the prompt its decode node lacks."""

from collections.abc import Callable


def always(new_tokens: int, prompt_tokens: int) -> bool:
    return True


def never(new_tokens: int, prompt_tokens: int) -> bool:
    return False


def uncached(new_tokens: int, prompt_tokens: int, *, tokens: float = 8192) -> bool:
    """llm-d, whose user sets the threshold."""
    return new_tokens > tokens


def conditional(
    new_tokens: int, prompt_tokens: int, *, tokens: float = 2048, share: float = 0.7
) -> bool:
    """Dynamo's option: unless the new tokens are few, and a small enough share of the prompt."""
    return not (new_tokens < tokens and new_tokens < share * prompt_tokens)


SPLIT_RULES: dict[str, Callable[..., bool]] = {
    "always": always,
    "never": never,
    "uncached": uncached,
    "conditional": conditional,
}
