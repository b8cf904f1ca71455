"""The config file as people write it: read as meant, or refused with its cause and no secret."""

import pytest

from kvhome.errors import UserError
from tests.cli.test_serve import settings_from


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setenv("THE_SECRET", "$s3cret\n")
    monkeypatch.setenv("THE_HOST", "a")

    def load(text):
        (path := tmp_path / "c.yaml").write_text(text)
        return settings_from(f"--config={path}")

    return load


@pytest.mark.parametrize(
    ("name", "written", "value"),
    [
        ("secret", "${THE_SECRET}", "$s3cret"),
        ("admin_token", "'${THE_SECRET}'", "$s3cret"),
        ("engine_key", "pa$$,word", "pa$$,word"),
        ("node", "[http://${THE_HOST}:1]", ("http://a:1",)),
        ("node", "http://a:1,name=a", ("http://a:1,name=a",)),
        ("model_alias", "a=m, b-*=m", ("a=m", "b-*=m")),
        ("session_header", "x-a,x-b", ("x-a", "x-b")),
        ("volatile_line", r"'^\${2,3}$'", (r"^\${2,3}$",)),
        ("max_requests", "2_000", 2000),
        ("max_requests", "2,000", 2000),
        ("max_requests", "2k", 2000),
        ("idle_seconds", ".5", 0.5),
        ("workers", "On", True),
    ],
)
def test_a_value_reads_as_meant(load, name, written, value):
    assert getattr(load(f"{name}: {written}"), name) == value


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("secret: ${UNSET_SECRET}", "secret: the variable UNSET_SECRET is not set"),
        ("secret: ${THE_SECRET:-s3cret}", "as with a default"),
        ("admin-token: $THE_SECRET", r"write a variable as \$\{NAME\}"),
        ("admin-token: sha256:s3cret", "cannot be a hash"),
        ("engine-key: os.environ/THE_SECRET", "os.environ/NAME is not read"),
        ("engine-key: !secret s3cret", "a tag"),
        ("{secret: a, s3cret}", ":1: there is no such setting"),
        ("max-requests: 2.000", "thousands or decimals"),
        ("idle-seconds: 5m", "no unit"),
    ],
)
def test_what_could_be_misread_is_refused_with_its_cause(load, text, cause):
    with pytest.raises(UserError, match=cause) as raised:
        load(text)
    assert "s3cret" not in str(raised.value)
