"""Every module of `torch_xla.examples` that has been released, with what it offered. This list may only grow."""

import importlib

import pytest
from recipe_runs import run_python

RELEASED = {
    "__main__": "main",
    "batch_norm": "batch_norm PlainBatchNorm",
    "bundled_torchax": "call_jax extract_jax",
    "catalog": "PACKAGE find_recipes",
    "data": "Batch Images Data load_data Batches accuracy",
    "decoder": "CONTEXT SIZES Block Decoder next_token_loss load_text text_batches",
    "flags": "whole_number positive_number artifact_folder training_flags resnet_flags export_flags",
    "image_folder": "SUFFIXES read_image_folder",
    "lazy_graph": "to_device copy_to_device arrange_arguments",
    "models": "RESNETS build_resnet",
    "output": "write_mlir plain_errors",
    "replicas": "thread_lock one_compilation use_cpu_replicas run_or_exit",
    "smoke": "FLAGS Failure run_python judge smoke",
    "step_state": "LR objects named_tensors with_slots eager_reference slot_name",
    "trace_report": "check_writable trace_report",
    "train_decoder": "warmup_then_cosine train",
    "train_resnet": "train",
    "train_resnet_amp": "train",
    "train_resnet_checkpoint": "SETTINGS save resume train",
    "train_resnet_compile": "train",
    "train_resnet_ddp": "train launch",
    "train_resnet_export": "export_step train",
    "train_resnet_export_composite": "MarkedGelu Gelu train",
    "train_resnet_export_fx": "Tensors export_step train",
    "train_resnet_export_jax": "Arrays LossAndBuffers max_pool export_step train",
    "train_resnet_fsdp": "train",
    "train_resnet_profile": "TRACED_STEPS train",
    "train_resnet_spmd": "train",
    "train_resnet_xla_ddp": "train launch",
    "trainer": "Trainer resnet_trainer",
}


@pytest.mark.parametrize(("name", "offered"), RELEASED.items(), ids=RELEASED)
def test_a_released_module_keeps_its_names(name, offered):
    module = importlib.import_module(f"torch_xla.examples.{name}")
    assert [each for each in offered.split() if not hasattr(module, each)] == []


def test_each_way_to_import_an_alias_gives_the_helper_itself(tmp_path):
    program = """
import pickle, sys
import torch_xla.examples.models
from torch_xla.examples import catalog, decoder
from torch_xla.examples.support import decoder as home, models
assert torch_xla.examples.models is models and decoder is home and "jax" not in sys.modules
assert pickle.loads(b"ctorch_xla.examples.decoder\\nDecoder\\n.") is home.Decoder
assert "train_resnet" in catalog.find_recipes()
import torch_xla.examples.no_such_helper
"""
    run = run_python(tmp_path, "-c", program)
    assert run.stderr.endswith("No module named 'torch_xla.examples.no_such_helper'\n"), run.stderr
