import re

import aiohttp
import pytest

from harness.processes import KVHOME, Process, kvhome, until


async def urls(process, count):
    await until(lambda: process.output.count("http://") == count or process.popen.poll())
    return re.findall(r"http://\S+", process.output) or pytest.fail(process.output)


async def cached(url):
    body = {"model": "big", "prompt": "a secret " * 100, "max_tokens": 1}
    async with aiohttp.request("POST", f"{url}/v1/completions", json=body) as response:
        return (await response.json())["usage"]["prompt_tokens_details"]["cached_tokens"]


async def test_pool_directory_outlives_a_killed_engine_and_holds_no_text(tmp_path):
    command = [*KVHOME, "sim-engine", "--listen", "127.0.0.1:0", "--model", "big"]
    command += ["--speed", 100, "--pool-dir", tmp_path]
    with Process(*command) as doomed, Process(*command, "--count", 2) as others:
        [first], rest = await urls(doomed, 1), await urls(others, 2)
        assert await cached(first) == 0
        doomed.kill()
        assert [await cached(url) for url in rest] == [192, 192]
        others.popen.terminate()
        assert others.popen.wait() == 0
    assert not any(b"secret" in file.read_bytes() for file in tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--speed", "0"], "--speed"), (["--listen", "127.0.0.1:65535", "--count", "2"], "65535")],
)
async def test_bad_flag_is_one_line_that_names_it(flags, cause):
    result = await kvhome("sim-engine", *flags)
    assert result.returncode == 1
    assert cause in result.stderr and len(result.stderr.splitlines()) == 1
