"""Faulty runtimes that a child process imports by their names. That is quick, since this needs no torch."""

import os
import subprocess
import sys
import time
from pathlib import Path

from toy_chip import chip

from trainhlo.hlo import ir
from trainhlo.run.xla.executable import XlaExecutable

lost = []


def has(module, name):
    with ir.opened(module) as parsed:
        return any(op.name == f"stablehlo.{name}" for op in ir.walk(parsed))


def on_tanh(action, when="run"):
    def make(module):
        if has(module, "sine"):
            raise NotImplementedError("no sine")
        is_bad = has(module, "tanh")
        if is_bad and when == "compile":
            action()
        executable = XlaExecutable(module)

        def run(*arrays):
            if lost or Path("burnt").exists():
                raise RuntimeError("device lost")
            if is_bad:
                action()
            return executable(*arrays)

        return run

    return make


def abort():
    os.write(2, b"tanh.cc:7: \x1b[31mcheck failed\n")
    os.abort()


def start_a_compiler_that_never_ends():
    compiler = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    with Path("compilers").open("a") as file:
        print(compiler.pid, file=file)
    time.sleep(600)


def start_a_compiler_that_segfaults():
    subprocess.run(["sh", "-c", "echo out of registers >&2; kill -SEGV $$"], check=True, capture_output=True)


crashes = on_tanh(abort)
exits = on_tanh(lambda: os._exit(0), "compile")
hangs = on_tanh(start_a_compiler_that_never_ends, "compile")
segfaults = on_tanh(start_a_compiler_that_segfaults, "compile")
wedges = on_tanh(lambda: lost.append(True))  # only the next call shows it
burns_out = on_tanh(Path("burnt").touch)  # and a new process does not help
several = chip(lacks=("tanh", "power"), wrong={"rsqrt": 1.05})
wrong_cosine = chip(wrong={"cosine": 2})


def not_installed(module):
    subprocess.run(["./no-such-compiler"], check=True)


def chatty(module, device):
    print(f"compiling for {device} in {os.getpid()}")
    return XlaExecutable(module)
