"""An export changes no file and starts no process: such a step is refused first."""

import contextlib
import csv
import gc
import importlib
import logging
import multiprocessing
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch import save

import trainhlo

X = torch.ones(3)


def on_a_thread(path):
    (thread := threading.Thread(target=lambda: swallowed(path))).start()
    thread.join()


def on_a_threads_thread(path):
    (thread := threading.Thread(target=lambda: on_a_thread(path))).start()
    thread.join()


def swallowed(path):
    with contextlib.suppress(Exception):
        path.write_text("new")


def through_a_temporary_file(path):
    with tempfile.NamedTemporaryFile(delete=False) as file:
        try:
            os.replace(file.name, path)
        finally:
            os.remove(file.name)


def through_a_link(path):
    with tempfile.TemporaryDirectory() as folder:
        os.symlink(path, f"{folder}/link")
        Path(folder, "link").write_text("new")


CHANGES = {
    "open": lambda path: open(path, "a").close(),
    "os.open": lambda path: os.close(os.open(path, os.O_RDWR | os.O_TRUNC)),
    "a new file": lambda path: path.with_name("new").write_text("new"),
    "torch.save": lambda path: torch.save({"step": 1}, path),
    "an imported save": lambda path: save({"step": 1}, f=str(path)),
    "np.save": lambda path: np.save(path, np.ones(2)),
    "safetensors": lambda path: safetensors.numpy.save_file({"a": np.ones(2)}, path),
    "sqlite": lambda path: sqlite3.connect(path.with_name("new")),
    "unlink": Path.unlink,
    "rename": lambda path: path.rename(path.with_name("new")),
    "truncate": lambda path: os.truncate(path, 0),
    "chmod": lambda path: path.chmod(0o600),
    "mkdir": lambda path: path.with_name("new").mkdir(),
    "rmtree": lambda path: shutil.rmtree(path.parent, ignore_errors=True),
    "copy": lambda path: shutil.copy(__file__, path),
    "subprocess": lambda path: subprocess.run(["rm", path]),
    "system": lambda path: os.system(f"rm {path}"),
    "multiprocessing": lambda path: multiprocessing.get_context("spawn").Process(target=path.unlink).start(),
    **{each.__name__: each for each in (swallowed, through_a_temporary_file, through_a_link)},
    **{each.__name__: each for each in (on_a_thread, on_a_threads_thread)},
}


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "best.npy").write_text("the best so far")
    mode = path.stat().st_mode
    yield path
    assert (list(tmp_path.iterdir()), path.read_text(), path.stat().st_mode) == ([path], "the best so far", mode)


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_branch_that_would_change_a_file_is_refused_first(change, path):
    def step(x):
        if x.sum() < 0:
            change(path)
        return x * 2

    with pytest.raises(trainhlo.ExportError, match=r"test_file_guard.py:\d+: the step .*\n.* in your loop"):
        trainhlo.export(step, (X,))


def test_a_file_that_is_open_already(path):
    with path.open("a") as log:
        with pytest.raises(trainhlo.ExportError, match=r"writes to .*best\.npy"):
            trainhlo.export(lambda x: print("a step", file=log) or x, (X,))
        assert "write" not in vars(log)


def test_a_csv_writer(path):
    with path.open("a") as file:
        for writer, row in ((csv.writer(file), [1]), (csv.DictWriter(file, ["loss"]), {"loss": 1})):
            with pytest.raises(trainhlo.ExportError, match="writerow, which is written in C"):
                trainhlo.export(lambda x, writer=writer, row=row: writer.writerow(row) and x, (X,))


def test_a_log_file_gets_no_record_of_the_exports_calls(path):
    log = logging.Logger("training")
    log.addHandler(handler := logging.FileHandler(path))
    trainhlo.export(lambda x: log.warning("a step") or x * 2, (X,))
    handler.close()
    assert "handle" not in vars(logging.FileHandler)


def test_a_pool_that_would_do_it(path):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with pytest.raises(trainhlo.ExportError, match="hands something to another thread"):
            trainhlo.export(lambda x: pool.submit(path.unlink).result() or x, (X,))


def test_recording_a_reference_changes_no_file_either(path):
    with pytest.raises(trainhlo.ExportError, match="removes"):
        trainhlo.record_reference(lambda x: path.unlink() or x, (X,), state={}, initial_state={})


def test_what_harms_nothing_exports(tmp_path, monkeypatch):
    (tmp_path / "writes_at_import.py").write_text("open(__file__ + '.log', 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    garbage = [tempfile.TemporaryDirectory(dir=tmp_path)]
    garbage.append(garbage)

    def step(x):
        importlib.import_module("writes_at_import")
        os.makedirs(tmp_path, exist_ok=True)
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as file, open(os.devnull, "w") as null:
            os.mkdir(f"{folder}/inner")
            torch.save(1, f"{folder}/inner/one")
            file.write(Path(__file__).read_bytes()), null.write("text"), print(end="", file=sys.stderr)
        gc.collect()
        return x * 2

    del garbage
    with pytest.warns(ResourceWarning):
        trainhlo.verify(trainhlo.export(step, (X,), check=False))


def test_other_threads_and_the_loop_write_as_before(tmp_path):
    asked, done = threading.Lock(), threading.Lock()

    def write():
        with asked:
            torch.save(1, tmp_path / "theirs")
            done.release()

    def step(x):
        if asked.locked() and not (tmp_path / "theirs").exists():
            asked.release(), done.acquire(timeout=60)
        return x * 2

    asked.acquire(), done.acquire()
    threading.Thread(target=write, daemon=True).start()
    trainhlo.export(step, (X,), reference=False)
    torch.save(2, tmp_path / "ours")
    assert (torch.load(tmp_path / "theirs"), torch.load(tmp_path / "ours")) == (1, 2)
