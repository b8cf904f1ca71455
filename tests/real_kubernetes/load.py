"""Sessions that keep talking while something is done to the cluster."""

import asyncio
import itertools
import random
from contextlib import asynccontextmanager

from tests.real_kubernetes.release import agent

SESSIONS = 16
PAUSE_SECONDS = 2, 6


@asynccontextmanager
async def talking(release):
    """Yields each session's turns as they grow. A request that fails ends the test."""
    agents, over = [agent() for _ in range(SESSIONS)], False
    sessions = [[await release.say(each)] for each in agents]

    async def talk(conversation, turns):
        pauses, last = random.Random(conversation.number), False
        while not last:
            last = over
            await asyncio.sleep(pauses.uniform(*PAUSE_SECONDS))
            turns.append(await release.say(conversation))

    async with asyncio.TaskGroup() as tasks:
        for conversation, turns in zip(agents, sessions, strict=True):
            tasks.create_task(talk(conversation, turns))
        yield sessions
        over = True


async def replay(release, sessions):
    """New sessions with as many turns as these had."""
    agents = [agent() for _ in sessions]
    return [
        [await release.say(each) for _ in turns]
        for each, turns in zip(agents, sessions, strict=True)
    ]


def hit_rate(sessions):
    turns = [turn for session in sessions for turn in session]
    return sum(turn.cached_tokens for turn in turns) / sum(turn.prompt_tokens for turn in turns)


def moves(sessions):
    """The turns that another node served than the turn before."""
    pairs = (pair for session in sessions for pair in itertools.pairwise(session))
    return [turn for before, turn in pairs if turn.node != before.node]
