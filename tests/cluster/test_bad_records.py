"""One bad record, on its way to real etcd or back, harms no other."""

from math import inf, nan

from kvhome.cluster import records
from kvhome.v1 import state_pb2 as pb
from tests.support.fleet import Conversation
from tests.support.mirrors import ROOT
from tests.support.processes import until


async def metrics(fleet, router):
    text = (await fleet.request("GET", router.admin, "/metrics")).body.decode()
    lines = [line.split() for line in text.splitlines() if line.startswith("kvhome_etcd_")]
    return {name.removeprefix("kvhome_etcd_"): float(value) for name, value in lines}


def branch(**fields):
    return pb.Branch(**{"pieces": 1, "hashes": [1], "sizes": [100]} | fields)


async def test_records_with_absurd_numbers_are_skipped_and_counted(fleet, etcd):
    node = (await fleet.engine()).name
    router = await fleet.router(etcd=etcd.endpoint)
    absurd = [
        pb.Policy(version=2**64 - 1, hashed=True),
        branch(session=1, used_at=nan),
        branch(session=2, turn=2**32 - 1),
        branch(session=3, prompt_tokens=4 * 10**9),
        branch(session=4, copies=[pb.Copy(node=node, idle_seconds=-inf)]),
        branch(session=5, sizes=[2**32 - 1]),
        pb.Prefix(hash=1, node=node, used_at=inf),
        pb.StoredResponse(hash=1, node=node, used_at=nan),
        pb.Eviction(node=node, used_at=nan),
        pb.NodeState(name="a", epoch=2**32 - 1),
        pb.NodeState(name="b", drain=1, drain_seconds=nan),
        pb.Replica(id="a", prefills=[pb.Prefill(node=node, prefill_seconds=nan)]),
        pb.Replica(id="b", prefills=[pb.Prefill(node=node, load_seconds=1e30)]),
        pb.Replica(id="c", prefills=[pb.Prefill(node=node, prefill_seconds=-1)]),
        pb.Replica(id="d", in_flight={node: 2**32 - 1}),
        pb.Replica(id="e", drains={node: pb.DrainReport(pending=2**32 - 1)}),
        pb.Worker(name=node, joules_per_output_token=inf),
        pb.Learned(model="sim", rates={"prefill_seconds_per_token": 5e-324}),
        pb.Learned(model="sim", node=node, rates={"tokens_per_byte": nan}),
    ]
    for record in (*absurd, branch(session=6)):
        await etcd.put(ROOT + records.key_of(record), records.encode(record))

    await until(lambda: (6, 0) in router.state.prefixes.branches)
    for each in (router, await fleet.router(etcd=etcd.endpoint)):
        assert (await metrics(fleet, each))["unreadable_total"] == len(absurd)
        [view] = (await fleet.admin(each, "nodes"))["nodes"]
        assert (view["in_flight"], view["backlog_seconds"]) == (0, 0)
    await fleet.say(router, Conversation())
