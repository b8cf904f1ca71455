"""The tenants file as people write it: read as meant, or refused with its cause and no key."""

from hashlib import sha256

import pytest

from kvhome.errors import Refusal, UserError
from kvhome.prompt.fingerprint import Key
from kvhome.request.tenants import Tenants

HASH = sha256(b"k-1").hexdigest()


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setenv("TEAM_KEY", "k-1\n")
    monkeypatch.setenv("TEAM_KEYS", "k-1,k-2")
    monkeypatch.setenv("TEAM_HASH", HASH)
    monkeypatch.setenv("EMPTY_KEY", "")

    def load(text, header=None):
        (path := tmp_path / "tenants.yaml").write_text(text)
        return Tenants(Key(), path, header, "engine-key")

    return load


def whose(tenants, key):
    try:
        return tenants.identify({"authorization": f"Bearer {key}"}).name
    except Refusal as refusal:
        return refusal.status


@pytest.mark.parametrize(
    "text",
    [
        *("", "# a: {keys: k-1}", "{}", "[]", "---\n", "tenants:", "tenants: []", "a:"),
        *("a: {keys: []}", "a:\n  keys:", "a:\n  keys:\n  # - k-1", "a:\n  keys:\n  - # k-1"),
        *("a:\n  # keys: k-1\n  weight: 2", "a: {keys: ''}", "a: {keys: [null, '']}"),
        *("a: {keys: none}", "a: {keys: NULL}", "a: {keys: [REVOKED]}", "default:"),
        *("a: {keys: k-1, disabled: true}", "a: {keys: k-1, blocked: Yes}"),
        *("a: {keys: k-1, enabled: false}", "a: {keys: ['${UNSET_KEY}', k-1], active: no}"),
    ],
)
def test_with_its_last_key_revoked_a_file_serves_nobody(load, text):
    tenants = load(text)
    assert {whose(tenants, key) for key in ("k-1", "", "none", "NULL", "REVOKED")} == {401}
    assert tenants.are_on
    assert tenants.for_engines({"x-api-key": "k-1"}) == {"authorization": "Bearer engine-key"}


@pytest.mark.parametrize(
    "keys",
    [
        *("k-1,k-2", "k-1, k-2,", "['k-1, k-2']", "|\n    k-1\n    k-2", "[!!str k-1, k-2]"),
        *("[${TEAM_KEY}, k-2]", "['${TEAM_KEY}', k-2]", "${TEAM_KEY}, k-2", "${TEAM_KEYS}"),
        *(f"[sha256:{HASH}, k-2]", f"[SHA256:{HASH.upper()}, k-2]", "[sha256:${TEAM_HASH}, k-2]"),
    ],
)
def test_keys_may_be_lists_variables_or_hashes(load, keys):
    tenants = load(f"a:\n  keys: {keys}\n  disabled: false")
    assert [whose(tenants, key) for key in ("k-1", "k-2")] == ["a", "a"]
    assert tenants.identify({"x-api-key": "k-1"}).key_id == HASH[:8]
    literals = keys, "k-1,k-2", "${TEAM_KEY}", HASH, f"sha256:{HASH}"
    assert {whose(tenants, key) for key in literals} == {401}


def test_64_hex_digits_are_a_key_and_the_key_that_they_hash_is_told_what_is_missing(load):
    tenants = load(f"a: {{keys: {HASH}}}")
    assert whose(tenants, HASH) == "a"
    with pytest.raises(Refusal, match="lacks `sha256:`"):
        tenants.identify({"x-api-key": "k-1"})


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("[${UNSET_KEY}]", "UNSET_KEY is not set"),
        ("${EMPTY_KEY}", "EMPTY_KEY is not set, or is empty"),
        ("[${TEAM_KEY:-s3cret}]", "as with a default"),
        ("$TEAM_KEY", r"\$NAME or"),
        ("$(cat s3cret)", r"\$\(NAME\)"),
        ("os.environ/TEAM_KEY", "os.environ/NAME is not read"),
        ("env:TEAM_KEY", "env:NAME is not read"),
        ("'%TEAM_KEY%'", "%NAME%"),
        ("!ENV TEAM_KEY", "a tag such as !ENV"),
        ("'{{ .Values.s3cret }}'", "template"),
        ("{{ s3cret }}", "template"),
        ("<s3cret>", "placeholder"),
        ("changeme", "placeholder"),
        ("/run/secrets/s3cret", "path"),
        ("vault:kv/s3cret", "store of secrets"),
        ("$2b$12$s3cret", "bcrypt"),
        ("sha512:s3cret", "64 hex digits"),
        (f"sha256:{HASH[:40]}", "64 hex digits"),
        (f"sha256:{sha256().hexdigest()}", "empty key"),
        ("k-1 s3cret", "Put commas between keys"),
        ("k-1;s3cret", "Put commas between keys"),
        ("[{key: s3cret}]", "a plain value or a list"),
    ],
)
def test_what_only_stands_for_a_key_is_refused(load, keys, cause):
    with pytest.raises(UserError, match=f"tenants.yaml:2: .*{cause}") as raised:
        load(f"a:\n  keys: {keys}")
    assert "s3cret" not in str(raised.value)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a: {keys: k, sk-SECOND}", ":1: tenant 'a': there is no such field"),
        ("a:\n  keys: k\n  SECOND: b", ":3: tenant 'a': there is no such field"),
        ("a:\n  keys: k\nSECOND: b", ":3: this is not a tenant"),
        ("SECOND: {weight: 0}", ":1: weight must be"),
        ("sk-SECOND: {models: m}", "a key stands where a tenant's name should"),
        ("a:\nkeys: [SECOND]", ":2: .*indent its fields"),
        ("a: {keys: k, priority: SECOND}", "takes interactive or batch"),
        ("a: {keys: k, rewrite: [SECOND]}", "takes tool-order or system-messages"),
        ("- {name: a, keys: SECOND}", "holds a list"),
        ("tenants:\n- {name: a, keys: SECOND}", "holds a list"),
        ("tenants: {a: {keys: k}}\nb: {keys: SECOND}", "beside `tenants:`"),
        ("SECOND", "holds plain text"),
        ("a: {api_key: SECOND}", "no field 'api_key'"),
        ("a: {keys: k, rpm_limit: 5}", "no field 'rpm_limit'.* requests-per-minute"),
        ("a: {keys: k, maxRequests: 5}", "did you mean 'max-requests'"),
        ("defaults: {weight: 2}\na: {keys: k}", "would not apply to other tenants"),
        ("default: {weight: 2}\na: {keys: k}", "would not apply to other tenants"),
        ("a:\n  keys: k\n  models:\n  # - m", ":3: .*names no model"),
        ("a: {keys: k, models: []}", "names no model"),
        ("a: {keys: k, models: [*]}", "needs quotes"),
        ("a: {keys: k, models: claude-.*}", "not a regular expression"),
        ("a: {keys: k, adapters: x y}", "Put commas between"),
        ("a: {keys: k, adapters: '*'}", "would hide every model"),
        ("a: {keys: k, disabled: soon}", "takes true or false"),
        ("a: {keys: k, tokens-per-minute: 2.000}", "thousands or decimals"),
        ("a: {keys: k, weight: '1,500'}", "thousands or decimals"),
        ("a: {keys: k, tokens-per-minute: 600/h}", "no unit"),
        ("a: {keys: k, max-requests: 1.5}", "whole number"),
    ],
)
def test_a_mistake_gets_its_cause_and_no_key(load, text, cause):
    with pytest.raises(UserError, match=cause) as raised:
        load(text)
    assert "SECOND" not in str(raised.value)


@pytest.mark.parametrize("limit", ["2_000_000", "2,000,000", "2 000 000", "2M", "2000k", "2e6"])
def test_numbers_and_lists_read_as_meant(load, limit):
    text = f"a:\n  tokens_per_minute: {limit}\n  weight: .5\n  models: m, claude-*"
    tenant = load(text).named("a")
    assert (tenant.per_minute, tenant.weight) == ({"tokens": 2_000_000}, 0.5)
    assert tenant.models == ("m", "claude-*")


@pytest.mark.parametrize("wrapper", ["", "tenants:\n"])
def test_defaults_are_merged_where_they_are_asked_for(load, wrapper):
    indent = "  " if wrapper else ""
    tenants = load(
        f"defaults: &defaults {{max_requests: 5, weight: 2}}\n{wrapper}"
        f"{indent}a: {{max-requests: 9, <<: *defaults, keys: k-1}}\n{indent}b: {{keys: k-2}}"
    )
    found = {each.name: (each.max_requests, each.weight) for each in tenants.known()}
    assert found == {"a": (9, 2), "b": (None, 1)}


def test_a_name_with_nothing_under_it_is_not_kept(load):
    assert [each.name for each in load("a:\n  keys: k-1\nSECOND:").known()] == ["a"]


def test_a_tenant_may_be_called_tenants(load):
    assert whose(load("tenants: {keys: k-1}"), "k-1") == "tenants"


def test_an_adapter_is_private_to_those_that_name_it(load):
    tenants = load(
        "a: {adapters: [a-*, ours], models: base}\nb: {adapters: ours}\n"
        "gone: {adapters: left, disabled: true}",
        header="x-tenant",
    )
    models = "base", "other", "a-1", "ours", "left"
    a, b, stranger = (tenants.identify({"x-tenant": name}) for name in "abc")
    assert list(filter(a.may_use, models)) == ["base", "a-1", "ours"]
    assert list(filter(b.may_use, models)) == ["base", "other", "ours"]
    assert list(filter(stranger.may_use, models)) == ["base", "other"]
    assert list(filter(a.is_private_to_another, models)) == ["left"]
    assert not b.may_use("an-alias", "a-1")
    with pytest.raises(Refusal, match="disabled"):
        tenants.identify({"x-tenant": "gone"})
