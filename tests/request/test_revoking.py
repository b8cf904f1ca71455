"""A key that leaves the tenants file stops working, whatever else is wrong at that time."""

from hashlib import sha256

import pytest

from harness.processes import until

KEPT = f"b: {{keys: ['plain', ${{KEPT_KEY}}, sha256:{sha256(b'hashed').hexdigest()}]}}\n"
KEYS = "leaked", "plain", "variable", "hashed", "new"


class Files:
    def __init__(self, fleet, folder):
        self.fleet = fleet
        self.tenants, self.prices = folder / "tenants", folder / "prices"

    async def start(self):
        return await self.fleet.router(tenants=self.tenants, prices=self.prices)

    async def reload(self):
        """Returns the keys that work afterwards."""
        self.router.reloader.asked.set()
        await until(lambda: not self.router.reloader.asked.is_set())
        return await self.working_keys(self.router)

    async def working_keys(self, router):
        statuses = {}
        for key in KEYS:
            reply = await self.fleet.request(
                "GET", router.http, "/v1/models", {}, {"x-api-key": key}
            )
            statuses[key] = reply.status
        assert set(statuses.values()) <= {200, 401}
        return [key for key in KEYS if statuses[key] == 200]


@pytest.fixture
async def files(fleet, tmp_path, monkeypatch):
    monkeypatch.setenv("KEPT_KEY", "variable")
    await fleet.engine()
    files = Files(fleet, tmp_path)
    files.tenants.write_text(f"a: {{keys: [leaked]}}\n{KEPT}")
    files.prices.write_text("models: {sim: {hit: 1, miss: 2, output: 3}}")
    files.router = await files.start()
    assert await files.working_keys(files.router) == ["leaked", "plain", "variable", "hashed"]
    return files


@pytest.mark.parametrize("text", ["a: {keys: []}", "# a: {keys: [leaked]}"])
async def test_the_last_key_is_cut_off_and_a_new_replica_starts(files, text):
    files.tenants.write_text(text)
    assert await files.reload() == []
    assert files.router.reloader.fault is None
    assert await files.working_keys(await files.start()) == []


@pytest.mark.parametrize(
    "data",
    [
        f"a: {{keys: [new], weight: heavy}}\n{KEPT}".encode(),
        f"a: {{keys: [new, #leaked]}}\n{KEPT}".encode(),
        f"a: {{keys: [new]\n// leaked\n{KEPT}".encode("utf-16"),
        f"a: {{keys: [leaked-2]}} # révoquée\n{KEPT}".encode("cp1252"),
        f"c: {{keys: new, colour: red}}\na: {{keys: [leaked], blocked: true}}\n{KEPT}".encode(),
        f"# leaked\na: [\n{KEPT}".replace("\n", "\r").encode(),
    ],
    ids=["bad value", "bad YAML", "UTF-16", "not UTF-8", "blocked", "CR"],
)
async def test_a_refused_file_revokes_keys_and_grants_none(files, data):
    files.tenants.write_bytes(data)
    assert await files.reload() == ["plain", "variable", "hashed"]
    assert files.router.reloader.fault


async def test_a_key_is_replaced_while_another_file_is_broken(files):
    files.prices.write_text("models: [")
    files.tenants.write_text("a: {keys: [new]}")
    assert await files.reload() == ["new"]
    assert "prices" in files.router.reloader.fault


async def test_a_deleted_file_serves_nobody_until_it_is_back(files):
    files.tenants.unlink()
    assert await files.reload() == []
    assert "No such file" in files.router.reloader.fault
    files.tenants.write_text("a: {keys: [new]}")
    await until(lambda: files.router.reloader.fault is None)
    assert await files.working_keys(files.router) == ["new"]


async def test_a_file_that_cannot_be_read_revokes_nothing(files):
    files.tenants.unlink()
    files.tenants.mkdir()
    assert await files.reload() == ["leaked", "plain", "variable", "hashed"]
