"""Whose a request is: the names that reports and bills group by."""

from typing import TYPE_CHECKING, NamedTuple

from kvhome.insight.names import OTHER, Variety
from kvhome.insight.record import TurnRecord

if TYPE_CHECKING:
    from kvhome.insight.session_totals import SessionTotals

# What a running replica tells apart. Clients choose some of these names, so each has a bound.
MAX_ACCOUNTS = 1000
MAX_TENANTS = 1000
MAX_MODELS = 100
MAX_CLIENTS = 100

# The fields of an `Account`. A plain tuple is equal to one, and takes a third of the time to make.
AccountKey = tuple[str, str, str, str, str, bool]


class Account(NamedTuple):
    tenant: str = ""
    key_id: str = ""
    model: str = ""
    client: str = ""
    client_version: str = ""
    estimated: bool = False


def account_of(turn: TurnRecord) -> AccountKey:
    return turn.tenant, turn.key_id, turn.model, turn.client, turn.client_version, turn.estimated


def client_name(of: "Account | TurnRecord | SessionTotals") -> str:
    return f"{of.client} {of.client_version}".strip()


class BoundedAccounts:
    """Past the bounds a name becomes `other`: the client's first, and the tenant's last."""

    def __init__(self) -> None:
        self._known: set[AccountKey] = set()
        self._tenants, self._models = Variety(MAX_TENANTS), Variety(MAX_MODELS)
        self._clients = Variety(MAX_CLIENTS)

    def of(self, turn: TurnRecord) -> AccountKey:
        if (account := account_of(turn)) in self._known:
            return account
        tenant, served = self._tenants.of(turn.tenant), not turn.failed
        payer = tenant, turn.key_id, self._models.of(turn.model, admit=served)
        named = self._clients.of(client_name(turn), admit=served) != OTHER
        client = (turn.client, turn.client_version) if named else (OTHER, "")
        # Half of the room is kept for new keys and models, which a bill needs more than clients.
        for account, room in (
            ((*payer, *client, turn.estimated), MAX_ACCOUNTS // 2),
            ((*payer, OTHER, "", turn.estimated), MAX_ACCOUNTS),
        ):
            if account in self._known or len(self._known) < room:
                self._known.add(account)
                return account
        return tenant, OTHER, OTHER, OTHER, "", turn.estimated
