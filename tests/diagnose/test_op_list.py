"""A table of ops with a yes/no column is read rightly, or refused by name."""

import pytest

import trainhlo
from trainhlo.diagnose.op_list import read_op_list

OPS = {"add", "sqrt", "not", "tanh"}


def read(tmp_path, text):
    (tmp_path / "ops").write_text(text, encoding="utf-8")
    return {name for name in read_op_list(tmp_path / "ops", OPS.__contains__) if name in OPS}


@pytest.mark.parametrize(
    "text",
    [
        "add,yes\nsqrt,no\nnot,yes",
        "Our chip\n\nop;Supported\nadd;TRUE\n;\nsqrt;FALSE\nnot;True\n",
        "| op | done |\n|---|---|\n| `add` | ✅ |\n| `sqrt` | ❌ |\n| `not` | ✅ |",
        "1,add,1\n2,sqrt,0\n3,not,1",
        "1\tadd\n0\tsqrt\n1\tnot",
        '{"add": true, "sqrt": false, "not": true}',
        "- [x] add\n- [ ] sqrt\n- [x] not",
        "add: supported\nsqrt: not supported\nnot: supported",
        "1. add\n2. not",
        "0,add\n1,not\n2,add",
    ],
)
def test_tables(tmp_path, text):
    assert read(tmp_path, text) == {"add", "not"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("op,f32,bf16\nadd,yes,yes\nsqrt,yes,no", "line 3: 'sqrt yes no' does not give one yes or no"),
        ("add,yes\nsqrt,partly", "line 2: 'sqrt partly' has no yes or no"),
        ("add,yes\nadd,no", "line 2: add is marked both"),
        ("add;ja\nsqrt;nein", "column of 'ja' and 'nein'"),
        ("add,x\nsqrt,", "column of '' and 'x'"),
    ],
)
def test_ambiguous_tables(tmp_path, text, message):
    with pytest.raises(trainhlo.ArgumentError, match=message):
        read(tmp_path, text)
