"""`kvhome loadtest --dry-run`: what a workload holds, without sending it."""

from kvhome_loadtest.cli.workload_options import WorkloadOptions
from kvhome_loadtest.report.figures import ratio
from kvhome_loadtest.report.rows import Section, percent
from kvhome_loadtest.report.terminal import print_json, print_sections
from kvhome_loadtest.workloads.ideal import IdealCache


def describe(workload: WorkloadOptions, *, as_json: bool) -> None:
    shape, cache = workload.shape(workload.context), IdealCache()
    counts = dict.fromkeys(("sessions", "requests", "prompt_tokens", "output_tokens"), 0)
    ideal_tokens = 0
    for session in workload.build(shape, workload.context):
        counts["sessions"] += 1
        for turn in session.turns:
            counts["requests"] += 1
            counts["prompt_tokens"] += turn.prompt.tokens
            counts["output_tokens"] += turn.output_tokens
            ideal_tokens += cache.serve(turn.prompt)
    counts["oversized_requests"] = shape.oversized_turns
    ideal_hit_rate = ratio(ideal_tokens, counts["prompt_tokens"])
    if as_json:
        print_json({**counts, "ideal_hit_rate": ideal_hit_rate})
    else:
        rows = [[name.replace("_", " ").capitalize(), f"{n:,}"] for name, n in counts.items()]
        rows.append(["Ideal hit rate", percent(ideal_hit_rate)])
        print_sections([Section("Workload", [], rows)])
