"""Batches and outputs nest in any of the usual containers, and in types registered with PyTorch's pytree."""

import collections
import dataclasses
import enum
import types

import numpy as np
import pytest
import torch
import toy_steps
from torch.utils import _pytree as pytree
from toy_steps import Batch, Pair

import trainhlo
from trainhlo.artifact import tree

X, Y = toy_steps.regression_batch()


def test_map_leaves_keeps_the_users_containers():
    given = collections.UserDict(a=Pair(X, [Y]), b=Batch(X), c=types.MappingProxyType({"d": Y}))
    mapped = tree.map_leaves(np.ndim, given)
    assert mapped == collections.UserDict(a=Pair(2, [1]), b=Batch(2), c={"d": 1})
    assert list(map(type, (mapped, *mapped.values()))) == [collections.UserDict, Pair, Batch, types.MappingProxyType]
    assert given["b"].values is X


def test_arguments_that_cannot_be_stored_are_refused():
    endless = []
    endless.append(endless)
    for value, message in ((object(), "args.0 is a object"), (endless, "nested at most"), ({(1, 2): X}, "the key")):
        with pytest.raises(trainhlo.ArgumentError, match=message):
            trainhlo.Signature.from_example({}, (value,), outputs=None)


def test_leaves_of_a_type_are_found_in_builtin_containers_only():
    arguments = ([1, "a", (2, Batch(3))], {"k": [4]})
    assert tree.leaves(arguments, of=int) == [1, 2, 4]
    assert tree.map_leaves(str, arguments, of=int) == (["1", "a", ("2", Batch(3))], {"k": ["4"]})
    assert tree.map_leaves(str, arguments, of=int, freeze=True) == (("1", "a", ("2", Batch(3))), {"k": ("4",)})


def test_the_limit_on_depth_can_be_reached():
    nested = X
    for _ in range(tree.MAX_DEPTH):
        nested = [nested]
    assert len(trainhlo.Signature.from_example({}, (), outputs=nested).outputs) == 1
    with pytest.raises(trainhlo.ArgumentError, match="at most 32 deep"):
        trainhlo.Signature.from_example({}, (), outputs=[nested])


class Scaled:
    """It has a shape and a dtype, and so could pass for an array."""

    shape, dtype = (2,), torch.float32

    def __init__(self, values, weights, scale):
        self.values, self.weights, self.scale = values, weights, scale


class KeyedScaled(Scaled):
    pass


class WeightedDict(dict):
    pass


class Mode(enum.Enum):
    SUM, MEAN = 1, 2


@dataclasses.dataclass
class WithMode:
    values: object
    mode: Mode


@dataclasses.dataclass
class Labelled:
    values: object
    label: str


def weighted_dict(children, _=None):
    result = WeightedDict(values=children[0])
    result.weights = children[1]
    return result


def keyed(each):
    return [(pytree.GetAttrKey(name), getattr(each, name)) for name in ("values", "weights")], each.scale


def flat(each):
    return [each.values, each.weights], each.scale


pytree.register_pytree_node(Scaled, flat, lambda children, scale: Scaled(*children, scale))
pytree.register_pytree_node(KeyedScaled, flat, lambda c, scale: KeyedScaled(*c, scale), flatten_with_keys_fn=keyed)
pytree.register_pytree_node(WeightedDict, lambda each: ([each["values"], each.weights], None), weighted_dict)
pytree.register_pytree_node(WithMode, lambda each: ([each.values], each.mode), lambda c, mode: WithMode(*c, mode))
pytree.register_pytree_node(Labelled, lambda each: ([each.values], each.label), lambda c, label: Labelled(*c, label))

ONES, TWOS = torch.ones(2), torch.full((2,), 2.0)


@pytest.mark.parametrize(
    ("cls", "names"), [(Scaled, ["batch.0", "batch.1"]), (KeyedScaled, ["batch.values", "batch.weights"])]
)
def test_a_registered_type_goes_in_and_comes_out(cls, names, tmp_path, monkeypatch):
    def step_fn(batch):
        return cls(batch.values * batch.weights * batch.scale, batch.weights, "done")

    trainhlo.export(step_fn, (cls(ONES, ONES + 1, 3.0),)).save(tmp_path / "step")
    exported = trainhlo.load(tmp_path / "step")
    assert [spec.name for spec in exported.signature.inputs] == names
    trainhlo.verify(exported)
    step = exported.compile()
    _, result = step({}, cls(TWOS, TWOS, 3.0))
    assert (type(result), result.values.tolist(), result.scale) == (cls, [12, 12], "done")
    with pytest.raises(trainhlo.ArgumentError, match=r"args\.0 has the pytree context 4\.0.*exported with 3\.0"):
        step({}, cls(TWOS, TWOS, 4.0))

    # A process that does not know the type passes and gets tuples.
    monkeypatch.delitem(pytree.SUPPORTED_NODES, cls)
    _, (values, weights) = step({}, (TWOS, ONES))
    assert (values.tolist(), weights.tolist()) == ([6, 6], [1, 1])


def test_a_tensor_that_only_the_registration_knows_is_an_input():
    exported = trainhlo.export(lambda batch: batch["values"] * batch.weights, (weighted_dict([ONES, ONES + 1]),))
    assert exported.compile()({}, weighted_dict([TWOS, TWOS + 1]))[1].tolist() == [6, 6]


def test_a_registered_dataclass_keeps_its_field_names_if_its_fields_can_be_stored():
    signature = trainhlo.Signature.from_example({}, (Labelled(X, "a"), WithMode(X, Mode.SUM)), outputs=None)
    assert [spec.name for spec in signature.inputs] == ["args.0.values", "args.1.0"]
    with pytest.raises(trainhlo.ArgumentError, match="MEAN"):
        signature.flatten_inputs((Labelled(X, "a"), WithMode(X, Mode.MEAN)))


def test_a_registered_type_can_be_carried():
    def step_fn(held, x):
        return KeyedScaled(held.values + x * held.scale, held.weights, held.scale)

    exported = trainhlo.export(step_fn, (KeyedScaled(ONES, TWOS, 3.0), ONES), carry=1)
    assert exported.compile()(exported.initial_state, TWOS)[0]["held.values"].tolist() == [7, 7]


@pytest.mark.parametrize("context", [object(), [ONES]])
def test_a_context_that_cannot_be_compared_is_refused(context):
    with pytest.raises(trainhlo.ExportError, match="a Scaled in batch has the pytree context"):
        trainhlo.export(lambda batch: batch.values + 1, (Scaled(ONES, TWOS, context),))
