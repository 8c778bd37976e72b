"""What one of 64 devices needs for a 7B Llama, by `trainhlo inspect`, and what finding that out costs. No step is run.

Run: python benchmarks/large_model.py [--layers 32]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time

SHARD = [f"--shard=*.{name}_proj=colwise" for name in ("q", "k", "v", "gate", "up")]
SHARD += ["--shard=*.o_proj=rowwise", "--shard=*.down_proj=rowwise"]
MESHES: dict[str, list[str]] = {
    "one device": [],
    "`data=64`": ["--mesh=data=64"],
    "`data=64`, sharded state": ["--mesh=data=64", "--shard-state"],
    "`data=8,model=8`": ["--mesh=data=8,model=8", *SHARD],
    "`data=8,model=8`, sharded state": ["--mesh=data=8,model=8", "--shard-state", *SHARD],
}


def export(path: str, layers: int) -> None:
    import torch
    import transformers
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    import trainhlo

    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig.from_dict({"num_hidden_layers": layers}))
        ids = torch.zeros(64, 2048, dtype=torch.int64)
    optimizer = torch.optim.AdamW(model.parameters())

    def step_fn(ids: torch.Tensor) -> torch.Tensor:
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    composites = trainhlo.standard_composites("flash_attention", "cross_entropy")
    composites[LlamaRMSNorm] = trainhlo.Composite("my.rms_norm", split="... _, _ -> ... _")
    trainhlo.export(step_fn, (ids,), composites=composites, reference=False).save(path)


def measured(*command: str) -> tuple[str, str]:
    """Return what a new process prints, and its seconds and peak memory."""
    began = time.monotonic()
    with subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read() if process.stdout else ""
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} has failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return output, f"{time.monotonic() - began:.0f} s, {peak / 1e9:.1f} GB"


def main(layers: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/step"
        print("The export takes", measured(__file__, f"--layers={layers}", f"--export={path}")[1], flush=True)
        print(f"| Mesh | State, GB | Activations, GB | TFLOP | Sent, GB | `inspect` takes |\n{'|---' * 6}|")
        for label, flags in MESHES.items():
            output, cost = measured("-m", "trainhlo", "inspect", path, "--json", *flags)
            summary = json.loads(output)
            state, activations, sent = (summary[f"{part}_bytes"] / 1e9 for part in ("state", "activations", "sent"))
            figures = (f"{figure:,.1f}" for figure in (state, activations, summary["flops"] / 1e12, sent))
            print(f"| {label} | {' | '.join(figures)} | {cost} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--export", metavar="PATH", help="only export the step, to this folder")
    args = parser.parse_args()
    export(args.export, args.layers) if args.export else main(args.layers)
