"""Without etcd, drains are kept in a file, so that a restart sends no session to a drained node."""

import logging
import os
from pathlib import Path
from urllib.parse import quote

from google.protobuf import json_format
from msgspec import DecodeError, json

from kvhome.cluster.plausible import is_plausible
from kvhome.errors import UserError
from kvhome.placement.state import FleetState
from kvhome.placement.store import Record
from kvhome.v1.state_pb2 import NodeState

log = logging.getLogger(__name__)


class DrainFile:
    """It holds the records of the draining nodes, and exists only while there are any."""

    def __init__(self, state: FleetState, listen: str, now: float) -> None:
        """Each router on a machine has its own, named for its traffic port."""
        folder = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111
        self._path = Path(folder, "kvhome", f"drains-{quote(listen, safe='')}.json")
        self._state, self._saved = state, self._read()
        # Why the last change could not be saved, if it could not.
        self.fault: str | None = None
        for record in self._saved:
            state.store.merge(record, now)
        state.store.publish = self._save

    def _read(self) -> list[NodeState]:
        try:
            entries = json.decode(self._path.read_bytes(), type=list[dict[str, object]])
            records = [json_format.ParseDict(entry, NodeState(), True) for entry in entries]
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return []
        except (OSError, DecodeError, json_format.ParseError) as error:
            advice = "delete it to forget its drains"
            raise UserError(f"cannot read {self._path}: {error}; {advice}") from None
        return list(filter(is_plausible, records))

    def _save(self, changed: Record) -> None:
        if not isinstance(changed, NodeState):
            return
        draining = [record for record in self._state.store.nodes.values() if record.drain]
        try:
            if draining != self._saved:
                self._write(draining)
            self._saved, self.fault = draining, None
        except OSError as error:
            self.fault = f"cannot write {self._path}: {error.strerror}"
            log.error("a restart would forget this change of a drain: %s", self.fault)

    def _write(self, draining: list[NodeState]) -> None:
        if not draining:
            return self._path.unlink(missing_ok=True)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        partial = self._path.with_suffix(".new")
        partial.write_bytes(json.encode([json_format.MessageToDict(each) for each in draining]))
        partial.replace(self._path)
        return None
