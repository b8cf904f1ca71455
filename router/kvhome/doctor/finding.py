"""What a check has found."""

from typing import Literal

import msgspec

Check = Literal[
    "fleet",
    "engines",
    "block-size",
    "prefix-caching",
    "cached-tokens",
    "queueing",
    "pool",
    "workers",
    "etcd",
    "etcd-secret",
    "etcd-quota",
    "etcd-compaction",
]


class Finding(msgspec.Struct):
    check: Check
    # With `warn` kvhome works, but worse than it could. `skip` is for what could not be measured.
    verdict: Literal["ok", "skip", "warn", "fail"]
    # A node or an etcd member, or empty for all of them.
    subject: str
    found: str
    advice: str = ""
