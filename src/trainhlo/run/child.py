"""Runs a runtime in a child process, so that its crash, its hang or its lost device ends only that process.

The child knows two requests, to compile a module and to run it. Each carries the module, so a new child can take over
from one that has died.
"""

import contextlib
import functools
import math
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import jax

from trainhlo import interrupts
from trainhlo.errors import CRASHED, HUNG, ArgumentError, CompileError, Error
from trainhlo.run.protocol import (
    BUILT_IN,
    Executable,
    Runtime,
    blaming,
    call_factory,
    check_name,
    find_factory,
    run_once,
)

_LOADING, _COMPILING, _RUNNING = "being imported", "compiling the module", "running the module"
_START = "import sys; sys.path[:] = sys.argv[3:]; from trainhlo.run.child import serve; serve(*sys.argv[1:3])"
_TICK = 0.1  # seconds between looks at the child
_GRACE = 5  # seconds in which an idle child may give its device back
_MAX_OUTPUT = 2**20  # bytes that are kept of what one request prints


@contextlib.contextmanager
def isolated(runtime: Runtime, device: Any, timeout: float | None) -> Iterator[Runtime]:
    """Yield a runtime that stands for this one. A user's runtime by name, or one with a timeout, is in a child."""
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise ArgumentError(f"timeout is {timeout!r}: give a number of seconds above 0")
    check_name(runtime)
    is_importable = isinstance(runtime, str) and not runtime.startswith("__main__:")
    if os.name == "nt":  # which can neither hand a child a socket nor end its group
        yield runtime
    elif is_importable and isinstance(device, str | int | None) and (timeout or runtime not in BUILT_IN):
        with contextlib.closing(ChildRuntime(str(runtime), timeout or math.inf)) as child:
            child.start()
            yield child
    elif timeout is None:
        find_factory(runtime)
        yield runtime
    else:
        raise ArgumentError(
            "a timeout needs a process of its own, which cannot be handed your objects: put the runtime in a file, "
            "and give it and its device by name, as in runtime='my_runtime:make', device='npu:0'"
        )


class ChildRuntime:
    """A factory whose work is done by the runtime `stands_for`, in a child process."""

    def __init__(self, name: str, timeout: float) -> None:
        self.stands_for, self._timeout = name, timeout
        self._process: subprocess.Popen[bytes] | None = None

    def __call__(self, module: bytes, **options: Any) -> Executable:
        def run(*arrays: Any) -> Any:
            self._request(_COMPILING, module, options)  # which takes no time, unless the child is new
            return self._request(_RUNNING, module, options, arrays)

        self._request(_COMPILING, module, options)
        return run

    def start(self) -> None:
        self._output = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115  (`close` closes it)
        self._connection, theirs = multiprocessing.Pipe()
        cpu_devices = jax.config.values["jax_num_cpu_devices"]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _START, self.stands_for, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # so that the compilers which it starts can be ended with it
                env=os.environ | ({"JAX_NUM_CPU_DEVICES": str(cpu_devices)} if cpu_devices > 0 else {}),
            )
        self._request(_LOADING)

    def close(self, grace: float = _GRACE) -> None:
        """End the child and all that it has started. The next request starts another."""
        if (process := self._process) is None:
            return
        self._process = None
        self._connection.close()
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(grace)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            self._output.close()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process that is stuck in a driver cannot die
            process.wait(_GRACE)

    def _request(self, task: str, *arguments: Any) -> Any:
        if self._process is None:
            self.start()
        try:
            answer = self._exchange(task, arguments)
        except BaseException:
            self.close(grace=0)
            raise
        self._output.seek(max(self._output.seek(0, os.SEEK_END) - _MAX_OUTPUT, 0))
        output = self._output.read().decode(errors="replace")
        self._output.truncate(0)
        if not isinstance(answer, Error):
            sys.stderr.write(output)  # also its stdout, since ours may be JSON
            return answer
        if isinstance(answer, CompileError):
            answer.stderr = output + answer.stderr
        verdict = getattr(answer, "verdict", None)
        if task != _COMPILING or verdict in (CRASHED, HUNG):  # a compiler's plain refusal leaves the device as it was
            self.close(grace=0 if verdict == HUNG else _GRACE)
        raise answer

    def _exchange(self, task: str, arguments: tuple[Any, ...]) -> Any:
        """Send a request, and return its answer, or the error that says why there is none."""
        process, name = self._process, self.stands_for
        assert process is not None
        with contextlib.suppress(EOFError, OSError):
            self._connection.send((task, *arguments))
            deadline = time.monotonic() + (math.inf if task == _LOADING else self._timeout)
            while not self._connection.poll(_TICK) and process.poll() is None:
                interrupts.check()
                if time.monotonic() > deadline:
                    return CompileError(f"the runtime {name} hangs: it is still {task} after {self._timeout:g} s", HUNG)
            if self._connection.poll():
                return self._connection.recv()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE)
        status = process.returncode
        how = signal.strsignal(-status) if status and status < 0 else f"exit status {status}"
        message = f"the runtime {name} crashes while {task} ({how})"
        return CompileError(message) if task == _LOADING else CompileError(message, CRASHED)


def serve(name: str, descriptor: str) -> None:
    """Answer the parent's requests until it closes the connection. This is the child's whole life."""
    os.set_inheritable(int(descriptor), False)
    connection = Connection(int(descriptor))
    threading.Thread(target=_end_with, args=[os.getppid()], daemon=True).start()
    compiled = functools.lru_cache(maxsize=64)(functools.partial(call_factory, name))

    def answer(task: str, module: bytes = b"", options: Any = None, arrays: Any = None) -> Any:
        if task == _RUNNING:
            return run_once(compiled(module, **options), arrays, name)
        if task == _COMPILING:
            compiled(module, **options)
        else:
            find_factory(name)
        return None

    with contextlib.suppress(EOFError):
        while True:
            request = connection.recv()
            try:
                with blaming(name, "returns something else than a list of arrays", passing=Error):
                    connection.send(answer(*request))
            except Error as error:
                connection.send(error)


def _end_with(parent: int) -> None:
    """End this child and its compilers if the parent is killed, since a hung one would hold the device for ever."""
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)
