"""Rules to compare with: the formulas that other routers document, not their programs.

They are given every advantage: exact and instant knowledge of each engine's cache and queue, and
the conversation that a request belongs to, whether or not it has an id.
"""

import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import count
from random import Random

from xxhash import xxh3_64_intdigest

from kvhome.errors import UserError
from kvhome_loadtest.simulation.machine import ClientTurn, Machine, Watcher
from kvhome_workers.simulated.job import Job

Machines = Sequence[Machine]


class RuleRouter:
    def __init__(self, rule: str, machines: Machines, seed: int) -> None:
        self._choose = partial(parse_rule(rule), self)
        self._machines = machines
        self._random = Random(seed)
        self._turns = count()
        self._homes: dict[str, Machine] = {}
        self._cached_tokens: dict[Job, int] = {}  # as of its dispatch

    def send(self, request: ClientTurn) -> None:
        machines = [each for each in self._machines if each.up and not each.draining]
        if not machines:
            return request.answer(None, None, None)
        machine = self._choose(request, machines)

        def ended(job: Job) -> None:
            del self._cached_tokens[job]
            if job.first_token_at == math.inf:
                self.send(request)
            else:
                request.answer(job, machine.name, None)

        storage, prompt = machine.model.storage, request.prompt
        cached_tokens = max(storage.cached_tokens(prompt), storage.pooled_tokens(prompt))
        job = machine.submit(prompt, request.output_tokens, Watcher(ended))
        self._cached_tokens[job] = cached_tokens
        return None

    def notice(self, machine: Machine) -> None:
        """A rule sees every machine as it is."""

    def round_robin(self, request: ClientTurn, machines: Machines) -> Machine:
        return machines[next(self._turns) % len(machines)]

    def least_loaded(self, request: ClientTurn, machines: Machines) -> Machine:
        return self._least(machines, lambda each: len(each.jobs))

    def session_hash(self, request: ClientTurn, machines: Machines) -> Machine:
        name = request.conversation
        return min(machines, key=lambda each: xxh3_64_intdigest(f"{name}/{each.name}".encode()))

    def sticky(self, request: ClientTurn, machines: Machines) -> Machine:
        """The first turn on the least loaded node, and then always there."""
        if self._homes.get(request.conversation) not in machines:
            self._homes[request.conversation] = self.least_loaded(request, machines)
        return self._homes[request.conversation]

    def threshold(self, request: ClientTurn, machines: Machines, *, match: float = 0.3) -> Machine:
        """SGLang's gateway and SMG: the best match, unless its load is far above the mean."""
        best = self._least(machines, lambda each: (-_match(request, each), len(each.jobs)))
        mean = sum(len(each.jobs) for each in machines) / len(machines)
        if _match(request, best) > match and len(best.jobs) <= max(1.5 * mean, mean + 64):
            return best
        return self.least_loaded(request, machines)

    def weighted(self, request: ClientTurn, machines: Machines, *, prefix: float = 3) -> Machine:
        """llm-d: scores for the prefix, the queue and the free cache, each from 0 to 1."""
        queues = {each: each.model.waiting_requests for each in machines}
        longest, shortest = max(queues.values()), min(queues.values())

        def score(machine: Machine) -> float:
            cache = machine.model.storage.cache
            queue = (longest - queues[machine]) / (longest - shortest) if longest > shortest else 1
            free = 1 - cache.pinned_blocks / cache.capacity_blocks
            return prefix * _match(request, machine) + 2 * queue + 2 * free

        return self._least(machines, lambda each: -score(each))

    def filter(self, request: ClientTurn, machines: Machines, *, match: float = 0.8) -> Machine:
        """llm-d: nodes that match well, unless they are 18 s behind; then the fewest tokens."""
        queued = {each: self._queued_tokens(each) for each in machines}
        matching = [each for each in machines if _match(request, each) >= match]
        behind = min((queued[each] for each in matching), default=math.inf) - min(queued.values())
        return self._least(machines if behind > 18 * 15_928 else matching, queued.__getitem__)

    def blocks(
        self,
        request: ClientTurn,
        machines: Machines,
        *,
        w: float = 1,
        local: float = 1,
        pool: float = 0.5,
    ) -> Machine:
        """Dynamo: prefill still to do, less credits for what is cached, and tokens in decode."""
        prompt = request.prompt
        pooled_tokens = machines[0].model.storage.pooled_tokens(prompt)

        def cost(machine: Machine) -> float:
            local_tokens = machine.model.storage.cached_tokens(prompt)
            credit = local * local_tokens + pool * max(0, pooled_tokens - local_tokens)
            prefill = self._queued_tokens(machine) + prompt.tokens - credit
            return w * prefill + sum(job.prompt.tokens for job in machine.jobs)

        return self._least(machines, cost)

    def _queued_tokens(self, machine: Machine) -> int:
        return sum(
            job.prompt.tokens - (job.depth_tokens or self._cached_tokens[job])
            for job in machine.model.queue.jobs
        )

    def _least(self, machines: Iterable[Machine], key: Callable[[Machine], object]) -> Machine:
        return min(machines, key=lambda each: (key(each), self._random.random()))


def _match(request: ClientTurn, machine: Machine) -> float:
    return machine.model.storage.cached_tokens(request.prompt) / request.prompt.tokens


RULES: dict[str, Callable[..., Machine]] = {
    "round-robin": RuleRouter.round_robin,
    "least-loaded": RuleRouter.least_loaded,
    "session-hash": RuleRouter.session_hash,
    "sticky": RuleRouter.sticky,
    "threshold": RuleRouter.threshold,
    "weighted": RuleRouter.weighted,
    "filter": RuleRouter.filter,
    "blocks": RuleRouter.blocks,
}


def parse_rule(text: str) -> Callable[[RuleRouter, ClientTurn, Machines], Machine]:
    """Reads `blocks` or `blocks:w=512:pool=0.75`."""
    name, *settings = text.split(":")
    if name not in RULES:
        raise UserError(f"there is no rule {name!r}; the rules are kvhome, {', '.join(RULES)}")
    known, values = inspect.getfullargspec(RULES[name]).kwonlyargs, {}
    for setting in settings:
        key, _, value = setting.partition("=")
        if key not in known or not value.replace(".", "", 1).isdecimal():
            takes = ", ".join(f"{each}=NUMBER" for each in known) or "no settings"
            raise UserError(f"the rule {name} takes {takes}, not {setting!r}")
        values[key] = float(value)
    return partial(RULES[name], **values)
