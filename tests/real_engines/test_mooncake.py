"""`--pool warmup` carries a session through a pool that has no prefetch call."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from harness.programs import ROOT, program
from tests.real_engines.fleet import BLOCK_TOKENS, START_SECONDS


@pytest.mark.timeout(START_SECONDS + 300)
def test_warmup_carries_a_session_through_mooncake(tmp_path):
    # Mooncake links to libibverbs even when it speaks TCP.
    libraries = Path(program("ibv_devices", "rdma-core")).parents[1] / "lib"
    result = tmp_path / "move.json"
    isolated = ["unshare", "--map-root-user", "--net", sys.executable, "-u"]
    command = [*isolated, "-m", "tests.real_engines.mooncake", libraries, result]

    print("\nWith Mooncake as the pool:", end="", flush=True)
    subprocess.run(command, cwd=ROOT, check=True)

    move = json.loads(result.read_text())
    whole_blocks = move["prompt_tokens"] - BLOCK_TOKENS
    assert move["ahead"]["pool_hit_tokens"] >= whole_blocks
    assert move["next_cached_tokens"] == move["during"]["local_hit_tokens"] > whole_blocks
