import json
from dataclasses import replace

from kvhome_loadtest.cli import demo


def test_the_demo_drains_a_node_without_a_failure_and_beats_round_robin(monkeypatch, capsys):
    monkeypatch.setattr(demo, "SESSIONS", 8)
    monkeypatch.setattr(demo, "TURNS", 4)
    monkeypatch.setattr(demo, "SPEED", 100)
    monkeypatch.setattr(demo, "ENGINE", replace(demo.ENGINE, speed=100))
    demo.demo(json=True)
    printed = json.loads(capsys.readouterr().out)
    ours, pooled, plain = (printed[name] for name in demo.CONTENDERS)
    assert printed["engines"] == "simulated"
    assert [(each["requests"], each["errors"]) for each in (ours, pooled, plain)] == [(32, 0)] * 3
    assert ours["carried_sessions"] > 0
    assert ours["hit_rate"] > ours["ideal_hit_rate"] - 0.02 > plain["hit_rate"]
    assert ours["local_hit_rate"] > pooled["local_hit_rate"]
