"""What a replica's admin port says of turns."""

from urllib.parse import quote

from harness.processes import until


async def get(fleet, replica, path):
    return await fleet.request("GET", replica.admin, f"/api/v1/{path}")


async def report(fleet, replica, turns):
    """Waits for them all, as a client can have its reply before the turn is recorded."""

    async def whole():
        answer = (await get(fleet, replica, "report")).json
        return answer["figures"]["turns"] >= turns and answer

    return await until(whole)


async def session(fleet, replica, id, turns):
    async def whole():
        reply = await get(fleet, replica, f"session?id={quote(id, safe='')}")
        return reply.status == 200 and len(reply.json["turns"]) >= turns and reply.json

    return await until(whole)


def labels(turns):
    return [" ".join(turn["causes"]) or turn["kind"] for turn in turns]
