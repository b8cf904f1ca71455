"""Every field of the installed engines' request schemas has been judged.

When this fails, read what the new field does in the engine's source. Then name it in the engine's
dialect, as refused or removed, or add it to `harmless_fields.txt`.
"""

import ast
import re
from pathlib import Path

import pytest

from harness.engines.install import VENV
from kvhome.engines.sglang import SGLANG
from kvhome.engines.vllm import VLLM
from tests.real_engines.sglang.install import PREFIX

HARMLESS = set(Path(__file__).with_name("harmless_fields.txt").read_text().split())
# The schemas of the routes that kvhome serves.
SERVED = re.compile("Chat|Completion|Responses|Messages|CountTokens|Embedding|okenize|Scor|Rerank")
UNSERVED = re.compile("Batch|Derender|Classif|Pooling|Cohere|Generative")


def request_fields(environment, package):
    """From the source, since importing an engine takes a minute."""
    files = environment.glob(f"lib/python*/site-packages/{package}/entrypoints/**/protocol.py")
    trees = [ast.parse(path.read_text()) for path in files]
    classes = {n.name: n for tree in trees for n in tree.body if isinstance(n, ast.ClassDef)}

    def fields_of(name):
        bases = {ast.unparse(base) for base in classes[name].bases} & classes.keys() - {name}
        own = {each.target.id for each in classes[name].body if isinstance(each, ast.AnnAssign)}
        return own.union(*map(fields_of, bases))

    requests = [n for n in classes if n.endswith("Request") and SERVED.search(n)]
    fields = set().union(*(fields_of(name) for name in requests if not UNSERVED.search(name)))
    return {name for name in fields if not name.startswith("_")}


@pytest.mark.parametrize(
    ("dialect", "environment", "package"),
    [(VLLM, VENV, "vllm"), (SGLANG, PREFIX, "sglang/srt")],
    ids=["vllm", "sglang"],
)
def test_every_field_is_refused_removed_or_harmless(dialect, environment, package):
    fields = request_fields(environment, package)
    assert {"messages", "prompt", "input", "stop_sequences", "priority"} <= fields
    controlling = {*dialect.refused_fields, *dialect.refused_on_responses, *dialect.removed_fields}
    assert not controlling & HARMLESS
    assert not fields - controlling - HARMLESS
