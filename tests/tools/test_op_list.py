"""A list, a table or JSON of ops is read rightly, and anything else is refused with its line."""

import pytest

import trainhlo
from trainhlo.tools.op_list import key_of, read_op_list

OPS = {"add", "sqrt", "not", "tanh"}


def read(tmp_path, text):
    (tmp_path / "ops").write_text(text, encoding="utf-8")
    return {name for name, _ in read_op_list(tmp_path / "ops", OPS) if name in OPS}


@pytest.mark.parametrize(
    "text",
    [
        "add,yes\nsqrt,no\nnot,yes",
        "Our chip\n\nop;Supported\nadd;TRUE\n;\nsqrt;FALSE\nnot;True\n",
        "| op | done |\n|---|---|\n| `add` | ✅ |\n| `sqrt` | ❌ |\n| `not` | ✅ |",
        "1,add,1\n2,sqrt,0\n3,not,1",
        "1\tadd\n0\tsqrt\n1\tnot",
        '{"add": true, "sqrt": false, "not": true}',
        '["add", "not"]',
        '{"supported": ["add", "not"], "not_supported": ["sqrt"]}',
        "Supported ops:\n\n- add\n- `not`  # sqrt is next\nmy.kernel",
        "op\nadd\nnot",
        'op,supported,notes\nadd,yes,"fast, too"\nsqrt,no,tanh\nnewer,yes,\nnot,yes,',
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
        ("op,chip1,chip2\nadd,yes,yes\nsqrt,yes,no", "line 3: 'sqrt yes no' does not give one yes or no"),
        ("op,f32,bf16\nadd,yes,yes\nsqrt,yes,soon", "line 3: 'sqrt yes soon'"),
        ("add, sqrt f32", "line 1: .* does not say if its types are for the last op or for all"),
        ("f32:\nadd", "line 1: .* has a type before any op"),
        ("add f33", "line 1: .* 'f33', which is no op and no element type"),
        ("add,,yes\nadd,bf16,no", "add is marked yes for all types, and no for one"),
        ("add,yes\nsqrt,partly", "line 2: 'sqrt partly' has no yes or no"),
        ("add,yes\nadd,no", "line 2: add is marked both"),
        ("add;ja\nsqrt;nein", "line 1: 'add;ja' has 'ja', which is no op"),
        ("add,x\nsqrt,", "line 1: 'add,x' has 'x'"),
        ("Supported:\nadd\n\nNot supported:\ntanh", "line 4: 'Not supported:'"),
        ("add\nNOT SUPPORTED\ntanh", "line 2: 'NOT SUPPORTED'"),
        ("add\nnot_supported\ntanh", "line 2: 'not_supported'"),
        ("add\nPlanned\ntanh", "line 2: 'Planned'"),
        ("add\n## Missing ops\ntanh", "line 2: '## Missing ops' says in a comment"),
        ("add\ntanh  # not supported yet", "line 2: .* says in a comment"),
        ("add supported\ntanh not supported", "line 1: 'add supported' has 'supported'"),
        ("add\ntanh (soon)", "line 2: 'tanh .soon.' has '.soon.'"),
        ("add\n~~tanh~~", "line 2"),
        ("- [x] add\n- [ ] sqrt", "line 1"),
        ("supported,unsupported\nadd,tanh", "line 1"),
        ("op,missing\nadd,no\ntanh,yes", "line 1: 'op missing' is a header under which yes may mean missing"),
        ("add,yes\nPlanned\ntanh,yes", "line 2: 'Planned' has no yes or no"),
        ('{"supported": ["add"],\n"planned": ["tanh"]}', "line 2: .*'planned'.* is neither"),
        ('["add",\n"tanh"', "line 2: .* is not JSON"),
    ],
)
def test_what_would_take_a_guess_is_refused(tmp_path, text, message):
    with pytest.raises(trainhlo.ArgumentError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize(
    "text",
    [
        "add f32 bf16\nsqrt f32",
        "ADD: FP32, BF16; sqrt: float32",
        "- stablehlo.add (f32, bfloat16)\n- sqrt [f32]",
        "add,f32,bf16\nsqrt,f32,\n",
        "add f32\nadd bf16\nsqrt f32",
        "op,f32,bf16\nerf,no,no\nadd,yes,yes\nsqrt,yes,no\ntanh,no,no",
        "Our chip\n| op | F32 | BF16 |\n|---|---|---|\n| add | ✅ | ✅ |\n| sqrt | ✅ | |",
        "op;done;types\nadd;yes;f32, bf16\nsqrt;yes;f32\ntanh;no;f32",
        "add,f32,yes\nadd,bf16,yes\nsqrt,f32,yes\nsqrt,bf16,no",
        '{"add": ["f32", "bf16"], "sqrt": ["f32"], "tanh": []}',
        '["add f32 bf16", "sqrt f32"]',
    ],
)
def test_element_types(tmp_path, text):
    (tmp_path / "ops").write_text(text, encoding="utf-8")
    found = {(key_of(name), dtype) for name, dtype in read_op_list(tmp_path / "ops", OPS)}
    assert found == {("add", "float32"), ("add", "bfloat16"), ("sqrt", "float32")}
