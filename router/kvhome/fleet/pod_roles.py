"""The role that each pod's labels give it. EndpointSlices do not carry those labels."""

import logging
from collections.abc import Collection, Iterable, Mapping

from kvhome.fleet.endpoint_slices import Metadata
from kvhome.fleet.membership import Member
from kvhome.placement.node import Role

log = logging.getLogger(__name__)

_OWN = {role.value: role for role in Role}
# The roles that each label can name. The first label that a pod has counts. llm-d's label also
# says whether a pod encodes images, and one that only encodes is no node.
LABELS = {
    "kvhome.io/role": _OWN,
    "llm-d.ai/role": _OWN
    | {
        "encode-prefill": Role.PREFILL,
        "prefill-decode": Role.BOTH,
        "encode-prefill-decode": Role.BOTH,
    },
}


class PodRoles:
    def __init__(self) -> None:
        # By the pod's uid, since a later pod may have its name. None for a label that is no role.
        self._roles: dict[str, Role | None] = {}

    def unread(self, members: Iterable[Member]) -> list[Member]:
        """An endpoint with no uid stands for no pod, and so has no labels to read."""
        return [member for member in members if member.uid and member.uid not in self._roles]

    def read(self, pods: Iterable[Metadata], members: Collection[Member]) -> None:
        """Keeps only the members' roles. A member that is not among the pods keeps its last."""
        uids = {member.uid for member in members}
        roles = {uid: role for uid, role in self._roles.items() if uid in uids}
        for pod in (pod for pod in pods if pod.uid in uids):
            try:
                roles[pod.uid] = _role_of(pod.labels or {})
            except ValueError as error:
                if roles.get(pod.uid, Role.BOTH):
                    log.warning("pod %s is left out of the fleet: %s", pod.name, error)
                roles[pod.uid] = None
        self._roles = roles

    def known(self, members: Iterable[Member]) -> list[Member]:
        """Those whose role is known, each with that role."""
        roles = ((each, self._roles.get(each.uid) if each.uid else each.role) for each in members)
        return [member._replace(role=role) for member, role in roles if role]


def _role_of(labels: Mapping[str, str]) -> Role:
    for label, roles in LABELS.items():
        if (value := labels.get(label)) is not None:
            if value not in roles:
                raise ValueError(f"its label {label}={value} is not prefill, decode or both")
            return roles[value]
    return Role.BOTH
