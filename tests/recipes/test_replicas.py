"""The two recipes with replicas keep them in step, and stop together."""

import socket

import pytest
import torch
from recipe_runs import FLAGS, QUICK_COMPILE, ROOT, STEPS, run_python, run_recipe
from torch.utils.data import DistributedSampler
from torch_xla.examples import train_resnet_xla_ddp
from torch_xla.examples.support.data import Batches, load_data
from torch_xla.examples.trainer import resnet_trainer

RECIPES = ["train_resnet_ddp", "train_resnet_xla_ddp"]


def averaging_two_gradients(args):
    """The parameters that one eager process reaches."""
    data = load_data(args)
    trainer = resnet_trainer(args, data.classes)
    samplers = [DistributedSampler(data.train, 2, rank, seed=args.seed, drop_last=True) for rank in range(2)]
    for pair in zip(*(Batches(data.train, args, sampler) for sampler in samplers), strict=True):
        assert not torch.equal(pair[0][0], pair[1][0])
        trainer.optimizer.zero_grad()
        for images, labels in pair:
            (trainer.loss_fn(trainer.model(images), labels) / 2).backward()
        trainer.optimizer.step()
    return {name: parameter.detach() for name, parameter in trainer.model.named_parameters()}


def assert_replicas_averaged(run, args):
    run.assert_learned()
    assert len(run.losses) == STEPS and run.stdout.count("held-out") == 1  # only rank 0 logs
    expected = averaging_two_gradients(args)
    first, second = ({name: run.observed(rank)["state"][name] for name in expected} for rank in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    torch.testing.assert_close(first, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("recipe", RECIPES)
def test_two_replicas_equal_one_process_that_averages(tmp_path, args, recipe):
    assert_replicas_averaged(run_recipe(tmp_path, recipe, "--replicas", 2), args)


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def test_ddp_averages_on_the_xla_backend(tmp_path, args, port):
    script = ROOT / "tests" / "recipes" / "observer" / "ddp_on_threads.py"
    meeting_point = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    assert_replicas_averaged(run_python(tmp_path, script, *FLAGS, observe=True, **meeting_point, **QUICK_COMPILE), args)


def test_ddp_averages_under_torchrun(tmp_path, args, port):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [*torchrun, "-m", "--", "torch_xla.examples.train_resnet_ddp", *FLAGS]
    run = run_python(tmp_path, *command, observe=True, GLOO_SOCKET_IFNAME="lo", **QUICK_COMPILE)
    assert_replicas_averaged(run, args)


@pytest.mark.parametrize(("recipe", "fault"), list(zip(RECIPES, ["kill", "raise"], strict=True)))
def test_one_dead_replica_stops_the_others(tmp_path, recipe, fault):
    run = run_recipe(tmp_path, recipe, "--replicas", 2, FAULT=f"{fault}:1:1")
    assert run.returncode == 1
    assert "all replicas stopped" in run.stderr
    assert ("RuntimeError: a planted fault" in run.stderr) == (fault == "raise")
    assert "held-out" not in run.stdout


def test_xla_ddp_refuses_torchrun(monkeypatch, args):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "a run")
    with pytest.raises(SystemExit, match="under torchrun these replicas would never meet"):
        train_resnet_xla_ddp.launch(args)
