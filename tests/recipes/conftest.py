import pytest
import torch_xla
from recipe_runs import FLAGS, run_recipe
from torch_xla.examples.support.flags import resnet_flags

# Autograd counts the devices once, in the first backward() of the process, whichever test that is in.
torch_xla.device()


@pytest.fixture(scope="session")
def baseline(tmp_path_factory):
    run = run_recipe(tmp_path_factory.mktemp("baseline"), "train_resnet")
    run.assert_learned()
    return run


@pytest.fixture
def args():
    """The flags that `run_recipe` passes."""
    return resnet_flags(None).parse_args(FLAGS)
