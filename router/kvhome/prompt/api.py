"""The four APIs that are routed by affinity."""

from enum import Enum


class Api(Enum):
    CHAT = "/v1/chat/completions"
    COMPLETIONS = "/v1/completions"
    MESSAGES = "/v1/messages"
    RESPONSES = "/v1/responses"

    @property
    def path(self) -> str:
        return self.value
