"""Comparing replicas' mirrors with what etcd really holds."""

import base64
import json

from harness.processes import until
from kvhome.cluster import records

ROOT = "/kvhome/v1/default/"


async def stored(member):
    """By key: the value, and the lease."""
    listing = json.loads(await member.ctl("get", "--prefix", ROOT, "-w", "json"))
    return {
        base64.b64decode(each["key"]).decode().removeprefix(ROOT): (
            base64.b64decode(each["value"]),
            each.get("lease"),
        )
        for each in listing.get("kvs", [])
    }


async def mirrors_equal_etcd(member, *replicas):
    def lasting(versions):
        return {k: v for k, v in versions if k.startswith(("branches/", "prefixes/", "nodes/"))}

    async def equal():
        if any(replica.sync.fault for replica in replicas):
            return False
        try:
            listing = await stored(member)
        except AssertionError:  # it is choosing a leader
            return False
        theirs = lasting((key, records.version(value)) for key, (value, _) in listing.items())
        return theirs and all(
            theirs == lasting((records.key_of(r), r.version) for r in replica.state.store.records())
            for replica in replicas
        )

    await until(equal)
