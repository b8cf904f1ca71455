"""The two ways of saying no. Neither message may hold prompt text or a key."""


class UserError(Exception):
    """Something the operator can fix. The command line prints it as one line, with no traceback."""


class Refusal(Exception):
    """A request that the router answers itself, in the error shape of the client's API."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
