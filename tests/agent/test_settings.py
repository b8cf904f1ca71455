import pytest

from kvhome.errors import UserError
from kvhome_workers.agent.settings import WorkerSettings
from tests.support.fleet import SECRET

ELSEWHERE = {"etcd": "etcd.example:2379", "secret": SECRET, "advertise_url": "gpu.example:8000/v1"}


def read(**flags):
    settings = WorkerSettings(**ELSEWHERE | flags)
    return settings.access(), settings.node(), settings.pool_host(), settings.sources()


def test_node_is_named_and_its_pool_is_called_by_the_advertised_host():
    _, node, pool_host, _ = read(pool="warmup", listen="0.0.0.0:50052")
    assert (node.name, node.url) == ("gpu.example:8000", "http://127.0.0.1:8000")
    assert pool_host == "gpu.example"


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ({"etcd": None}, "add --etcd"),
        ({"secret": None}, "KVHOME_SECRET"),
        ({"advertise_url": None}, "add --advertise-url"),
        ({"name": "a/b"}, "only letters"),
        ({"pool": "lmcache"}, "Add --pool-url"),
        ({"pool": "warmup"}, "use --listen 0.0.0.0:50052"),
        ({"events": ("5557",)}, "is not tcp://"),
        ({"events": ("tcp://*:5557,tcp://*:5558",)}, "is not tcp://"),
        ({"events": ("tcp://*:0",)}, "leave out --events"),
    ],
)
def test_settings_that_cannot_work_say_what_to_change(flags, advice):
    with pytest.raises(UserError, match=advice):
        read(**flags)
