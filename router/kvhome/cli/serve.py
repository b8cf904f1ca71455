"""`kvhome serve`."""

import asyncio
import logging
import signal
from pathlib import Path

import uvloop
from cyclopts import App, ArgumentCollection
from cyclopts.config import Env, Yaml

from kvhome.errors import UserError
from kvhome.replica import running
from kvhome.settings import Settings
from kvhome.tasks import failure_of, race

log = logging.getLogger(__name__)


def _config_file(app: App, commands: tuple[str, ...], arguments: ArgumentCollection) -> None:
    for token in arguments["--config"].tokens:
        if not Path(token.value).expanduser().is_file():
            raise UserError(f"there is no config file {token.value}")
        Yaml(token.value, use_commands_as_keys=False)(app, commands, arguments)


serve = App(name="serve", config=[Env("KVHOME_", command=False), _config_file])


@serve.default
def _serve(*, settings: Settings = Settings()) -> None:  # noqa: B008
    """Route requests to a fleet of engines.

    Example: `kvhome serve --node http://10.0.0.1:8000 --node http://10.0.0.2:8000`
    """
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    uvloop.run(_until_stopped(settings))


async def _until_stopped(settings: Settings) -> None:
    async with running(settings) as replica:
        stopped, loop = asyncio.Event(), asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, stopped.set)
        log.info(
            "serving http://%s, gRPC %s, admin http://%s", replica.http, replica.grpc, replica.admin
        )
        await race(stopped.wait(), failure_of(replica.loops))
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C again does not wait
        log.info("stopping once open streams have ended")
