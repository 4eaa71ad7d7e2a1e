"""KV state and reservations each have one owner, and no other module modifies them."""

import ast
import re
from pathlib import Path

import pytest

import flashstream

ROOT = Path(flashstream.__file__).parent
_CONTAINER_METHODS = "add|append|clear|discard|extend|insert|pop|remove|setdefault|update"


@pytest.fixture(scope="module")
def mutations():
    """Return each source file's assignment targets and called expressions, as text."""

    def iter_mutations(path):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Attribute | ast.Subscript):
                if not isinstance(node.ctx, ast.Load):
                    yield f"{ast.unparse(node)} ="
            elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
                yield f"{ast.unparse(node.func)}()"

    return {p.relative_to(ROOT).as_posix(): [*iter_mutations(p)] for p in ROOT.rglob("*.py")}


@pytest.mark.parametrize(
    ("pattern", "owners"),
    [
        (
            rf"(\b|_)kv\.\w+(\[.*)? =$|(\b|_)kv\.\w+\.({_CONTAINER_METHODS})\(\)",
            ["decoder/kv_cache.py"],
        ),
        (r"\.(allocate_page|add_references|remove_references)\(\)", ["decoder/kv_cache.py"]),
        (r"(pools|allocator)\.\w+(\[.*)? =$", ["decoder/kv_cache.py"]),
        (r"(allocator\.set_limits|\.set_reserved_bytes)\(\)", ["generation/reservations.py"]),
        (r"\.reserved_bytes =$", ["streaming/pass_memory.py"]),
    ],
    ids=["cache fields", "reference counts", "allocator fields", "limits", "reserved bytes"],
)
def test_only_the_owner_modifies_state(mutations, pattern, owners):
    writers = [
        path for path, texts in mutations.items() if any(map(re.compile(pattern).search, texts))
    ]
    assert writers == owners
