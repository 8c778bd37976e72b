"""The training steps that the benchmarks time. Plain PyTorch, with random weights and data."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

Batch = tuple[torch.Tensor, torch.Tensor]
# For losses that depend on the mode's own random masks or roundings. ResNet-50's third moves by percents in float32.
LOOSE = 0.03


@dataclass
class Work:
    model: nn.Module
    batch: Batch
    make_optimizer: Callable[..., torch.optim.Optimizer]
    autocast: bool = False  # to bfloat16
    loss_tolerance: float = 1e-3  # between modes, on the first three losses


class Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=ids).logits.flatten(0, 1)


class GPT(nn.Module):
    def __init__(self, layers: int, width: int, heads: int, length: int, vocabulary: int) -> None:
        super().__init__()
        self.heads = heads
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Parameter(torch.zeros(length, width))
        nn.init.normal_(self.tokens.weight, std=0.02)
        self.attend = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width)) for _ in range(layers)
        )
        self.project = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))
        self.feed = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.tokens(ids) + self.positions
        for attend, project, feed in zip(self.attend, self.project, self.feed, strict=True):
            q, k, v = attend(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
            x = x + project(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
            x = x + feed(x)
        return F.linear(self.norm(x), self.tokens.weight).flatten(0, 1)


class Recurrent(nn.Module):
    def __init__(self, layers: int, width: int, vocabulary: int) -> None:
        super().__init__()
        self.tokens, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary)
        self.lstm = nn.LSTM(width, width, layers, batch_first=True)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(self.tokens(ids))[0]).flatten(0, 1)


def sgd(parameters: Any, **options: Any) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, lr=1e-4, momentum=0.9, **options)


def adamw(parameters: Any, **options: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, lr=1e-4, **options)


def vision(name: str, rows: int, size: int, make_optimizer: Any = sgd, **options: Any) -> Work:
    from torchvision import models

    batch = torch.randn(rows, 3, size, size), torch.randint(1000, (rows,))
    return Work(getattr(models, name)(**options), batch, make_optimizer, loss_tolerance=LOOSE)


def language(model: nn.Module, length: int, vocabulary: int, rows: int = 8) -> Work:
    return Work(model, (torch.randint(vocabulary, (rows, length)), torch.randint(vocabulary, (rows * length,))), adamw)


def gpt(layers: int = 4, width: int = 256, heads: int = 4, length: int = 128, vocabulary: int = 4096) -> Work:
    return language(GPT(layers, width, heads, length, vocabulary), length, vocabulary)


def hugging_face(
    name: str, layers: int, width: int, length: int, vocabulary: int, rows: int = 8, **options: Any
) -> Work:
    import transformers

    cls = getattr(transformers, name)
    config = cls.config_class(
        vocab_size=vocabulary, hidden_size=width, num_hidden_layers=layers, num_attention_heads=width // 64, **options
    )
    config.use_cache = False
    return language(Logits(cls(config)), length, vocabulary, rows)


def small_llama(rows: int, length: int, checkpointed: bool = False) -> Work:
    work = hugging_face("LlamaForCausalLM", 4, 512, length, 8192, rows, intermediate_size=1376)
    if checkpointed:
        llama: Any = work.model.model
        llama.gradient_checkpointing_enable({"use_reentrant": False})
    return work


def in_bfloat16(work: Work) -> Work:
    return replace(work, autocast=True, loss_tolerance=LOOSE)


def mlp() -> Work:
    model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.LayerNorm(64), nn.Linear(64, 10))
    return Work(model, (torch.randn(16, 32), torch.randint(10, (16,))), adamw)


def large_kernels() -> Work:
    layers = (nn.Conv2d(128, 128, 13, padding=6, groups=128) for _ in range(4))
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return Work(model, (torch.randn(4, 128, 28, 28), torch.randint(128, (4,))), adamw)


NO_DROPOUT: dict[str, Any] = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
REAL_SIZES: dict[str, Callable[[], Work]] = {
    "resnet50_224": lambda: vision("resnet50", 8, 224, adamw),
    "convnext_224": lambda: vision("convnext_tiny", 4, 224, adamw),
    "gpt2": lambda: replace(hugging_face("GPT2LMHeadModel", 4, 768, 512, 50257, rows=2), loss_tolerance=LOOSE),
    "llama_2048": lambda: small_llama(1, 2048),
    "llama_bf16": lambda: in_bfloat16(small_llama(4, 512)),
    "llama_checkpointed": lambda: small_llama(4, 512, checkpointed=True),
    "lstm": lambda: language(Recurrent(2, 256, 1024), 256, 1024, rows=16),
}
SMALL_SIZES: dict[str, Callable[[], Work]] = {
    "mlp": mlp,
    "gpt": gpt,
    "bert": lambda: hugging_face("BertForMaskedLM", 4, 256, 128, 4096, intermediate_size=1024, **NO_DROPOUT),
    "llama": lambda: hugging_face("LlamaForCausalLM", 4, 256, 128, 4096, intermediate_size=688),
    "resnet18": lambda: vision("resnet18", 16, 64),
    "resnet50": lambda: vision("resnet50", 16, 64),
    "mobilenet_v3": lambda: vision("mobilenet_v3_small", 16, 64, dropout=0.0),
}
LAYERS: dict[str, Callable[[], Work]] = {
    "depthwise_13": large_kernels,
    "lstm_16": lambda: language(Recurrent(2, 256, 1024), 16, 1024, rows=16),
}
WORK: dict[str, dict[str, Callable[[], Work]]] = {
    "cpu": REAL_SIZES | SMALL_SIZES | LAYERS,
    "cuda": {
        "resnet50": lambda: in_bfloat16(vision("resnet50", 128, 224)),
        "gpt2": lambda: in_bfloat16(gpt(12, 768, 12, 1024, 50304)),
        "llama": lambda: in_bfloat16(
            hugging_face("LlamaForCausalLM", 12, 768, 1024, 32000, intermediate_size=2048, num_key_value_heads=4)
        ),
    },
}


def make_step(model: Any, optimizer: torch.optim.Optimizer, autocast: bool) -> Callable[..., torch.Tensor]:
    def step_fn(data: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        with torch.autocast(data.device.type if autocast else "cpu", torch.bfloat16, enabled=autocast):
            loss = F.cross_entropy(model(data), target)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step_fn


def seconds_of(work: Callable[[], Any], clock: Callable[[], float] = time.perf_counter) -> float:
    began = clock()
    work()
    return clock() - began


def count_flops(work: Work) -> int:
    """Of one step's matrix products and convolutions, with padding and masked attention. Counted on one row."""
    data = work.batch[0]
    # The counter does not know the fused kernels of attention and of an LSTM.
    unfused = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), unfused, FlopCounterMode(display=False) as counter:
        work.model.eval()(data[:1])
    return 3 * len(data) * counter.get_total_flops()  # the backward has two products for each of the forward's
