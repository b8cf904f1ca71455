"""A release, unpacked from git and run as processes."""

import subprocess
from pathlib import Path
from types import SimpleNamespace

from harness.processes import KVHOME, Process, free_port, until
from harness.programs import ROOT
from kvhome.plumbing.address import Address
from tests.support.fleet import SECRET

# By version, the oldest first.
COMMITS = {"0.1.0": "4f2d027", "0.2.0": "e262026"}
LAST_VERSION = list(COMMITS)[-1]
SOURCES = ("router", "workers", "loadtest")
# The installed entry points follow today's modules, so the release's own are named here.
COMMANDS = {
    "serve": "kvhome.cli.serve:serve",
    "report": "kvhome.cli.report:report",
    "worker": "kvhome_workers.agent.command:worker",
}


def unpack(version, folder, *paths):
    commit = COMMITS[version]
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit, *paths], capture_output=True)
    assert archive.returncode == 0, f"this clone lacks {commit}: run `git fetch --unshallow`"
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)


class Release:
    def __init__(self, version, folder: Path):
        self.version = version
        unpack(version, folder, *SOURCES)
        metadata = folder / "router" / f"kvhome-{version}.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text(f"Name: kvhome\nVersion: {version}\n")
        lines = [f"{name} = {target}" for name, target in COMMANDS.items()]
        (metadata / "entry_points.txt").write_text("\n".join(["[kvhome.commands]", *lines]))
        self.env = {
            "PYTHONPATH": ":".join(str(folder / source) for source in SOURCES),
            "KVHOME_SECRET": SECRET,
            "XDG_STATE_HOME": str(folder / "state"),
        }
        where = [KVHOME[0], "-c", "import kvhome; print(kvhome.__file__)"]
        assert subprocess.check_output(where, env=self.env, text=True).startswith(str(folder))

    def start(self, fleet, *arguments):
        return fleet.enter_context(Process(*KVHOME, *arguments, env=self.env))

    async def router(self, fleet, *flags):
        """It has the addresses that `Fleet` needs to talk to a replica."""
        http, grpc, admin = (Address("127.0.0.1", free_port()) for _ in range(3))
        listen = f"--listen={http}", f"--grpc-listen={grpc}", f"--admin-listen={admin}"
        process = self.start(fleet, "serve", *listen, *flags)
        await until(lambda: "serving" in process.output or process.popen.poll() is not None)
        assert process.popen.poll() is None, process.output
        return SimpleNamespace(http=http, admin=admin, process=process)
