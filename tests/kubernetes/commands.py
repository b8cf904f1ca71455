"""Hands a container's command to the real command line, short of running it."""

import re
from unittest import mock

from kvhome.cli.main import build_app

FIELDS = {"POD_IP": "192.0.2.1", "POD_NAME": "pod-1", "KVHOME_ENGINE_KEY": "engine-key"}


def parse(words, env=None):
    """What the subcommand would be called with."""
    words = [re.sub(r"\$\((\w+)\)", lambda found: FIELDS[found[1]], word) for word in words]
    with mock.patch.dict("os.environ", env or {}):
        _, bound, _ = build_app().parse_args(words, exit_on_error=False)
    return bound.arguments
