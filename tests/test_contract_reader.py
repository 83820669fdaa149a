"""Whatever a contract header holds, the reader refuses it by line or passes it on only as text."""

import ast
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cuda_kernels as ck
from codegen import render
from codegen.errors import SourceError
from cuda_kernels.author.starting import STARTER

pytestmark = pytest.mark.one_major
INCLUDE = Path(ck.__file__).with_name("include")
HEADER = (STARTER / "contract.h.in").read_text("utf-8").replace("NAME", "unit_rows")
HEADER = HEADER.replace(
    "  /// The scaled", '  /// How.\n  Choice how CK(choices="a b", default="a");\n  /// The scaled'
)
WORDS = st.sampled_from(
    [
        *(
            '"""',
            "'''",
            "\\",
            '\\"',
            '"',
            "\r",
            "\n",
            "\0",
            "\f",
            "\u2028",
            "é",
            "{{ 1 }}",
            "#",
            "*/",
            "/*",
        ),
        *("(", ")", "{", "}", ",", ";", "=", "...", " ", "-1", "1e99", "9" * 30, "True", "None"),
        *(
            "struct",
            "union",
            "In",
            "Out",
            "InOut",
            "Size",
            "bool",
            "long long",
            "CK(",
            "[3]",
            ": 3",
        ),
        *(
            "x",
            "n",
            "out",
            "_x",
            "$",
            "default",
            "min",
            "optional=True,",
            "number=True,",
            "\\xff",
            "\\n",
        ),
        "__import__('os').system('true')",
    ]
)
TEXT = st.lists(WORDS | st.text(max_size=2), max_size=5).map("".join)


def generate(folder, text):
    header = folder / "contract.h"
    header.write_bytes(text.encode(errors="replace"))
    ops = render.read_ops([header], INCLUDE)
    return ops, render.render_project(ops, {"contract.h": text}, "1", text)


def assert_only_declares(ops, files):
    """The generated Python has the statements that its templates have, and no other."""
    start, stub = (ast.parse(files[Path(name)]).body for name in ("__init__.py", "__init__.pyi"))
    assert len(start) == 5 and len(stub) == 4 + len(ops)
    for op, function in zip(ops, stub[4:], strict=True):
        assert function.name == op.name and len(function.body) == 1
        assert ast.get_docstring(function).split()[: len(op.doc.split())] == op.doc.split()
    made = {}
    exec(files[Path(f"_cu{ck.runtime.MAJOR}/contracts.py")], made)
    for op in ops:
        contract = made["CONTRACTS"][op.name]
        assert [each.choices for each in contract.scalars] == [each.encoded for each in op.scalars]


@settings(max_examples=400)
@given(
    st.lists(
        st.tuples(st.randoms(use_true_random=False), st.integers(0, 6), TEXT),
        min_size=1,
        max_size=2,
    )
)
def test_any_edit(tmp_path_factory, edits):
    text = HEADER
    for random, length, new in edits:
        at = random.randrange(HEADER.index("/// Scale"), len(HEADER))
        text = text[:at] + new + text[at + length :]
    folder = tmp_path_factory.getbasetemp()
    try:
        generated = generate(folder, text)
    except SourceError as error:
        assert str(error).startswith((str(folder), str(INCLUDE)))
    else:
        assert_only_declares(*generated)


@given(TEXT.filter(lambda text: not {"\n", "\r"} & set(text)))
def test_any_comment(tmp_path_factory, comment):
    text = HEADER.replace("Scale each row to unit length.", f"A {comment} z")
    text = text.replace("The rows.", f"A {comment} z")
    assert_only_declares(*generate(tmp_path_factory.getbasetemp(), text))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("default=1e-12", "default=1e39", "default cannot be"),
        ("default=1e-12", "default=True", "default cannot be"),
        ("default=1e-12", "default=-1", "must be at least 0.0"),
        ("float eps", "float _check", "cannot be the name"),
        ("Leading leading", "struct { int a; } own", "plain ASCII name"),
        ("Leading leading", "int é", "plain ASCII name"),
        ('choices="a b"', 'choices=("a", "b")', 'write one string, choices="a b"'),
        ("min=0.0", 'needs="x"', "an earlier bool or optional input"),
        ("error=2e-6", "error=-1", "must not be negative"),
        ('choices="a b"', r'choices="a \ud800"', "choices cannot be|invalid"),
    ],
)
def test_refusals(tmp_path, old, new, message):
    with pytest.raises(SourceError, match=rf"contract\.h:\d+: .*({message})"):
        generate(tmp_path, HEADER.replace(old, new))
