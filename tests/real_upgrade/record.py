"""Has the last release write the files in tests/recorded/released/.

Run it as `python -m tests.real_upgrade.record`. Its output differs each time, so run it only to
add to what is covered.
"""

import asyncio
import gzip
import json
import tempfile
from pathlib import Path

from harness.etcd import Member
from harness.processes import free_port, kvhome, until
from harness.programs import ROOT
from kvhome.placement.store import KINDS
from kvhome_workers.simulated.pool import SharedPool
from tests.agent.publisher import BLOCK_TOKENS, Publisher, removed
from tests.agent.publisher import stored as blocks_stored
from tests.agent.test_agent import answering
from tests.real_upgrade.released import Release
from tests.support.fleet import PATHS, Conversation, Fleet, words
from tests.support.meddling import Holding, answers
from tests.support.mirrors import stored

RECORDED = ROOT / "tests" / "recorded" / "released"
ACME, BOLT = {"authorization": "Bearer acme-key"}, {"x-api-key": "bolt-key"}
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}


async def record(folder, fleet, etcd):
    release, pool = Release(folder), SharedPool()
    engines = {name: await fleet.engine(pool=pool, speed=20) for name in "abc"}
    nodes = [f"--node={each.url},name={name},pool={each.url}" for name, each in engines.items()]
    flags = *nodes, f"--etcd={etcd.endpoint}", "--pool=lmcache"
    flags += f"--tenants={RECORDED / 'tenants.yaml'}", f"--prices={RECORDED / 'prices.yaml'}"
    router = await release.router(fleet, *flags, f"--turn-log={folder / 'turns.jsonl'}")
    await release.router(fleet, *flags)  # a replica reports its load only if there is another

    talks = [
        (Conversation(api, words(6000, "shared"), turn_bytes=3000), headers)
        for api in PATHS
        for headers in (ACME, BOLT | {"x-session-id": f"{api}-session"})
    ]
    for _ in range(2):
        for conversation, headers in talks:
            reply = await fleet.say(router, conversation, headers)
    response = {"id": reply.json["id"], "headers": headers, "home": reply.node}

    edited = Conversation(turn_bytes=8000, **STREAMED)
    for system in ("Be brief.", "Be brief.", "Be thorough."):
        edited.system = system
        await fleet.say(router, edited, ACME)
    await evict(release, fleet, etcd, router, engines, edited)
    await fail_and_retry(fleet, router, engines)

    await fleet.admin(router, "nodes/c/drain", "PUT")
    await until(lambda: is_drained(fleet, router))
    conversations = []
    for conversation, headers in talks:
        reply = await fleet.say(router, conversation, headers)
        request = {"path": conversation.path, "headers": headers, "body": conversation.next_body()}
        conversations.append(request | {"home": reply.node, "session": reply.session})

    for engine in engines.values():
        engine.meddle = Holding()
    body = Conversation(turn_bytes=400_000, **STREAMED).next_body()
    in_prefill = asyncio.create_task(fleet.post(router, PATHS["chat"], body, ACME))
    await fleet.admin(router, "policy/hash", "PUT")

    async def of_every_kind():
        found = await stored(etcd)
        folders = {key.partition("/")[0] for key in found}
        return folders >= {kind.folder for kind in KINDS.values()} and found

    await until(of_every_kind)
    await asyncio.sleep(2)  # for the last report of load, and the last lines of the log
    values = {key: value.hex() for key, (value, _) in (await stored(etcd)).items()}
    log = (folder / "turns.jsonl").read_bytes()
    in_prefill.cancel()

    (RECORDED / "etcd.json").write_text(json.dumps(values, indent=0) + "\n")
    (RECORDED / "turns.jsonl.gz").write_bytes(gzip.compress(log, mtime=0))
    report = await kvhome("report", "--json", RECORDED / "turns.jsonl.gz", env=release.env)
    (RECORDED / "report.json").write_text(report.stdout)
    requests = json.dumps({"conversations": conversations, "response": response}).encode()
    (RECORDED / "next_requests.json.gz").write_bytes(gzip.compress(requests, mtime=0))


async def evict(release, fleet, etcd, router, engines, conversation):
    reply = await fleet.say(router, conversation, ACME)
    engine, publisher = engines[reply.node], await fleet.enter_async_context(Publisher())
    engine.meddle = answering("/kv_event_sources", {"0": publisher.source._asdict()})
    flags = f"--engine={engine.url}", f"--name={reply.node}", f"--listen=127.0.0.1:{free_port()}"
    release.start(fleet, "worker", f"--etcd={etcd.endpoint}", *flags)
    await publisher.subscribed()
    blocks = range(1, 8000 // BLOCK_TOKENS)
    await publisher.send(blocks_stored(blocks, None, engine.seen[-1].headers["x-session-id"]))
    await publisher.send(removed(blocks[:19:-1]))
    await until(lambda: etcd.ctl("get", "--prefix", "/kvhome/v1/default/evictions/"))


async def fail_and_retry(fleet, router, engines):
    """One turn fails at its home and succeeds elsewhere. The next fails everywhere."""
    conversation = Conversation()
    home = (await fleet.say(router, conversation, ACME)).node
    engines[home].meddle = answers(500)
    assert (await fleet.say(router, conversation, ACME)).node != home
    for engine in engines.values():
        engine.meddle = answers(500)
    assert (
        await fleet.post(router, conversation.path, conversation.next_body(), ACME)
    ).status > 499
    for engine in engines.values():
        engine.meddle = None


async def is_drained(fleet, router):
    return [node["state"] for node in (await fleet.admin(router, "nodes"))["nodes"]] == [
        *("up", "up", "drained")
    ]


async def main():
    with tempfile.TemporaryDirectory() as folder:
        async with Member() as etcd, Fleet() as fleet:
            await record(Path(folder), fleet, etcd)


if __name__ == "__main__":
    asyncio.run(main())
