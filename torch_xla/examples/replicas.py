"""Keeps one failed replica from leaving the others waiting in a collective."""

import os
import sys
import traceback
from argparse import Namespace
from collections.abc import Callable


def run_or_exit(index: int, train: Callable[[int, Namespace], None], args: Namespace) -> None:
    """Runs one replica. `torch_xla.launch` waits for all replicas after an exception, but not after an exit."""
    try:
        train(index, args)
        return
    except SystemExit as error:
        print(error, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)
