"""Arrays on IREE's device."""

import os
import subprocess
import sys

LAST_HOLDER = """
import gc, jax, numpy as np
from trainhlo.run.iree import executable

x = np.ones(3, np.float32)
module = jax.export.export(jax.jit(lambda x: x + x))(x).mlir_module_serialized
(array,) = executable.IreeExecutable(module)(x)
executable._device.cache_clear()
gc.collect()
print(np.asarray(array))
del array
"""


def test_an_array_may_be_the_last_to_hold_its_device_as_when_python_exits():
    poisoned = os.environ | {"MALLOC_PERTURB_": "165"}  # so that a use of freed memory crashes every time
    assert subprocess.check_output([sys.executable, "-c", LAST_HOLDER], env=poisoned, text=True) == "[2. 2. 2.]\n"
