"""How export's time and memory grow with the model.

Run: python benchmarks/growth.py [--billion]
"""

import argparse
import multiprocessing
import resource
import time

from work import gpt, make_step

import trainhlo


def peak_gib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def measure(layers: int, width: int) -> None:
    work = gpt(layers, width)
    optimizer = work.make_optimizer(work.model.parameters())
    export, step_fn = trainhlo.export, make_step(work.model, optimizer, autocast=False)
    before, began = peak_gib(), time.perf_counter()
    export(step_fn, work.batch, state={"model": work.model, "optimizer": optimizer}, reference=False)
    seconds, size = time.perf_counter() - began, sum(each.nbytes for each in work.model.parameters()) / 2**30
    print(f"| {layers} | {width} | {size:.2f} | {seconds:.1f} | {peak_gib() - before:.2f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--billion", action="store_true", help="add a model of 1B parameters; needs 10 GiB")
    sizes = [(4, 256), (12, 256), (40, 256)] + [(20, 2048)] * parser.parse_args().billion
    print("| Layers | Width | Weights, GiB | Export, s | Added memory, GiB |\n|---|---|---|---|---|", flush=True)
    for size in sizes:
        process = multiprocessing.get_context("spawn").Process(target=measure, args=size)  # a fresh peak for each
        process.start()
        process.join()
        if process.exitcode:
            raise SystemExit(process.exitcode)
