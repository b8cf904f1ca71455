"""Without etcd, the records of weights are kept in files, so that a restart changes no salt."""

import logging
from contextlib import suppress

from kvhome.cluster import records
from kvhome.cluster.state_folder import replace_file, state_folder
from kvhome.placement.store import WEIGHTS_SECONDS, Record, Store
from kvhome.v1.state_pb2 import Weights

log = logging.getLogger(__name__)


def load_weights(store: Store, now: float) -> None:
    """Each file has the name and the bytes that its record would have in etcd."""
    with suppress(OSError):
        for path in (state_folder() / "weights").iterdir():
            # A file that cannot be read only makes a pool cold once.
            with suppress(OSError, ValueError):
                record = records.decode(f"weights/{path.name}", path.read_bytes())
                if isinstance(record, Weights) and now - record.used_at < WEIGHTS_SECONDS:
                    store.merge(record, now, just_written=False)
                else:
                    path.unlink()


def save_weights(record: Record) -> None:
    if not isinstance(record, Weights):
        return
    path = state_folder() / records.key_of(record)
    try:
        replace_file(path, records.encode(record))
    except OSError as error:
        said = "cannot write %s: %s, so a restart may make sessions cold; set XDG_STATE_HOME"
        log.warning(said, path, error.strerror)
