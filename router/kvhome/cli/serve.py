"""`kvhome serve`."""

import asyncio
import gc
import logging
import signal
import sys

import uvloop
from cyclopts import App, CycloptsError

from kvhome.app.logs import json_logs
from kvhome.app.replica import running
from kvhome.app.settings import Settings
from kvhome.cli.config_file import SOURCES, misspelt_variables
from kvhome.errors import UserError
from kvhome.plumbing.garbage import THRESHOLDS, collect_when_quiet
from kvhome.plumbing.open_files import raise_open_files_limit

log = logging.getLogger(__name__)

serve = App(name="serve", config=SOURCES)


@serve.default
def _serve(*, settings: Settings = Settings()) -> None:  # noqa: B008
    """Route requests to a fleet of engines.

    Example: `kvhome serve --node http://10.0.0.1:8000 --node http://10.0.0.2:8000`
    """
    raise_open_files_limit()
    gc.freeze()  # what imports made stays, so the collector need not look at it again
    gc.set_threshold(*THRESHOLDS)
    with json_logs(settings.log_level):
        for variable, meant in misspelt_variables():
            log.warning("%s is not a setting; did you mean %s?", variable, meant)
        uvloop.run(_until_stopped(settings))


def _reread() -> Settings:
    try:
        _, bound, _ = serve.parse_args(sys.argv[2:], print_error=False, exit_on_error=False)
    except CycloptsError as error:
        raise UserError(str(error)) from None
    settings: Settings = bound.arguments.get("settings", Settings())
    return settings


async def _until_stopped(settings: Settings) -> None:
    async with running(settings, _reread) as replica:
        replica.loops.start(collect_when_quiet(replica.router.scheduler.admission.open))
        stopped, loop = asyncio.Event(), asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, stopped.set)
        loop.add_signal_handler(signal.SIGHUP, replica.reloader.asked.set)
        scheme = "https" if settings.tls_cert else "http"
        where = f"{scheme}://{replica.http}", replica.grpc, f"{scheme}://{replica.admin}"
        log.info("serving %s, gRPC %s, admin %s", *where)
        await replica.loops.beside(stopped.wait())
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C again does not wait
        log.info("stopping once open streams have ended")
