"""The prices file as people write it: read as meant, or refused with its cause."""

import pytest

from kvhome.admin.price_file import load_prices
from kvhome.errors import UserError


@pytest.fixture
def load(tmp_path):
    def load(text):
        (path := tmp_path / "prices.yaml").write_text(text)
        return load_prices(path)

    return load


@pytest.mark.parametrize("hit", [".30", "$0.30", "0.30 USD", "'0.3'", "3e-1"])
def test_an_amount_reads_as_meant(load, hit):
    rate = load(f"models: {{m: {{hit: {hit}, miss: 3., output: 1_500}}}}").rate("m", 0)
    assert (rate.hit, rate.miss, rate.output) == (0.3, 3, 1500)


@pytest.mark.parametrize(
    ("model", "bases", "miss"),
    [
        ("claude-opus-4", (), 5),
        ("claude-opus-5", (), 4),
        ("claude-haiku", ("qwen",), 3),
        ("tuned", ("claude-haiku",), 3),
        ("tuned", ("qwen",), 2),
        ("other", (), 1),
    ],
)
def test_the_nearest_name_and_then_the_longest_pattern_give_the_price(load, model, bases, miss):
    names = "*", "qwen", "claude-*", "claude-opus-*", "claude-opus-4"
    lines = [f"  '{name}': {{<<: *d, miss: {n}}}\n" for n, name in enumerate(names, 1)]
    prices = load(f"defaults: &d {{hit: 0, miss: 9, output: 9}}\nmodels:\n{''.join(lines)}")
    assert prices.rate(model, 0, bases).miss == miss


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("models: {m: {input_cost_per_token: 3e-06}}", "'input_cost_per_token'.*a million tokens"),
        ("models: {m: {hit: 3e-07, miss: 3e-06, output: 1.5e-05}}", "prices of one token"),
        ("models: {m: {hit: €1, miss: 2, output: 3}}", "may not be USD"),
        ("models: {m: {hit: 0,30, miss: 2, output: 3}}", "decimals take a point"),
        ("models: {m: {hit: 1, miss: 2, output: 3M}}", "`output` takes a plain number"),
        ("models: {m: {hit: 1, miss: 2, output: 3/1k}}", "no unit"),
        ("models: {m: {miss: 2, output: 3}}", "`hit` is missing"),
        ("models: {default: {hit: 1, miss: 2, output: 3}}", 'under "\\*"'),
        ("models:\n  a, b: {hit: 1, miss: 2, output: 3}", "model 'a, b'"),
        ("models: {claude-.*: {hit: 1, miss: 2, output: 3}}", "not a regular expression"),
        ("models:\n  *: {hit: 1, miss: 2, output: 3}", "needs quotes"),
        ("models: [{name: m, hit: 1}]", "a list"),
        ("model_list: []", "no field 'model_list'.*needs `models`"),
    ],
)
def test_what_could_be_misread_is_refused_with_its_cause(load, text, cause):
    with pytest.raises(UserError, match=cause):
        load(text)
