"""Only the billing fields go, however a gateway has joined the prompt to them."""

import pytest

from kvhome.prompt.parts import without_billing_line

HEADER = "x-anthropic-billing-header:"
LINE = f"{HEADER} cc_version=2.1.0.a1b; cc_entrypoint=sdk-cli; cch=5f3a9;"


@pytest.mark.parametrize("joint", ["", " ", "\t", "\n", " \r\n"])
@pytest.mark.parametrize("prompt", ["You are kind; be brief.\nRules.", "Rules.", "a=1; then b", ""])
def test_the_prompt_is_kept_whole(joint, prompt):
    assert without_billing_line(LINE + joint + prompt) == prompt


@pytest.mark.parametrize(
    "fields", [" cch=1", " cch=1; channel=public", " cc_version=2;cch=1;", " 5f3a9", ""]
)
def test_a_line_of_its_own_goes_whole(fields):
    assert without_billing_line(f"{HEADER}{fields}\n\n  Rules.") == "\n  Rules."


def test_a_joined_block_keeps_its_other_fields():
    block = {"type": "text", "cache_control": {"type": "ephemeral"}}
    joined = [block | {"text": f"{HEADER} cch=1 Be brief."}]
    assert without_billing_line(joined) == [block | {"text": "Be brief."}]
