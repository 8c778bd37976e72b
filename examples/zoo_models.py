"""Twenty real architectures at a small size, for `zoo.py`. Each comes from its usual library, with its dropout on.

Each function returns the model, its loss as a function of a batch, and a batch. It imports its library itself, so that
you need only the libraries of the models that you ask for. The first eight are the families of MLCommons' AlgoPerf.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Workload = tuple[nn.Module, Callable[..., Tensor], dict[str, Any]]
MODELS: dict[str, Callable[[], Workload]] = {}

VOCABULARY = 64
ENCODER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = ENCODER | {"num_key_value_heads": 2, "use_cache": False}
ENCODER_DECODER = {"d_model": 16, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
for side in ("encoder", "decoder"):
    ENCODER_DECODER |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 32}


def in_zoo(make: Callable[[], Workload]) -> Callable[[], Workload]:
    MODELS[make.__name__] = make
    return make


def classifier(model: nn.Module) -> Workload:
    batch = {"images": torch.randn(4, 3, 32, 32), "labels": torch.randint(10, (4,))}
    return model, lambda images, labels: F.cross_entropy(model(images), labels), batch


def from_transformers(name: str, batch: dict[str, Tensor], **settings: Any) -> Workload:
    import transformers

    architecture = getattr(transformers, name)
    model = architecture(architecture.config_class(vocab_size=VOCABULARY, **settings))
    return model, lambda **batch: model(**batch).loss, batch


def padded_text() -> dict[str, Tensor]:
    tokens, mask = torch.randint(3, VOCABULARY, (2, 8)), torch.arange(8) < torch.tensor([[8], [6]])
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.masked_fill(~mask, -100)}


def speech_recognizer(name: str, **settings: Any) -> Workload:
    batch = {"input_values": torch.randn(2, 800), "labels": padded_text()["labels"]}
    features = {"conv_dim": (8, 8), "conv_stride": (5, 4), "conv_kernel": (10, 4)}
    positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    # SpecAugment draws from NumPy's generator, which no program can carry.
    return from_transformers(name, batch, apply_spec_augment=False, **features, **positions, **ENCODER | settings)


class DLRM(nn.Module):
    """Written out, since TorchRec loads only beside the one torch that its kernels were built for."""

    def __init__(self, tables: int = 4, width: int = 8) -> None:
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(50, width, mode="sum") for _ in range(tables))
        self.bottom = nn.Sequential(nn.Linear(13, 16), nn.ReLU(), nn.Linear(16, width), nn.ReLU())
        self.top = nn.Sequential(nn.Linear(width + tables * (tables + 1) // 2, 16), nn.ReLU(), nn.Linear(16, 1))

    def forward(self, dense: Tensor, sparse: Tensor) -> Tensor:
        dense = self.bottom(dense)
        features = torch.stack([dense, *(bag(sparse[:, i]) for i, bag in enumerate(self.bags))], 1)
        rows, columns = torch.triu_indices(features.shape[1], features.shape[1], 1)
        return self.top(torch.cat([dense, (features @ features.mT)[:, rows, columns]], 1)).squeeze(1)


@in_zoo
def dlrm() -> Workload:
    model = DLRM()
    batch = {"dense": torch.randn(16, 13), "sparse": torch.randint(50, (16, 4, 3)), "clicks": torch.rand(16).round()}
    return model, lambda dense, sparse, clicks: F.binary_cross_entropy_with_logits(model(dense, sparse), clicks), batch


class UNet(nn.Module):
    """Written out, since MONAI does not import beside the newest PyTorch."""

    def __init__(self, widths: tuple[int, ...] = (4, 8, 16)) -> None:
        super().__init__()

        def block(inputs: int, outputs: int) -> nn.Module:
            first, second = (nn.Conv2d(width, outputs, 3, padding=1, bias=False) for width in (inputs, outputs))
            return nn.Sequential(
                *(x for conv in (first, second) for x in (conv, nn.InstanceNorm2d(outputs), nn.LeakyReLU()))
            )

        self.down = nn.ModuleList(map(block, (1, *widths), widths))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2, bias=False) for width in widths[-2::-1])
        self.up = nn.ModuleList(block(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        maps = [self.down[0](x)]
        for block in self.down[1:]:
            maps.append(block(F.avg_pool2d(maps[-1], 2)))
        x = maps.pop()
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat([grow(x), maps.pop()], 1))
        return self.head(x)


@in_zoo
def unet() -> Workload:
    model = UNet()
    batch = {"scans": torch.randn(2, 1, 16, 16), "targets": torch.randn(2, 1, 16, 16)}
    return model, lambda scans, targets: F.l1_loss(model(scans), targets), batch


@in_zoo
def resnet() -> Workload:
    from timm import create_model

    sizes: dict[str, Any] = {"layers": (1, 1, 1, 1), "channels": (8, 8, 16, 16), "output_stride": 16}
    return classifier(create_model("resnet50", num_classes=10, **sizes))


@in_zoo
def vit() -> Workload:
    from timm.models import VisionTransformer

    return classifier(VisionTransformer(32, 8, num_classes=10, embed_dim=32, depth=2, num_heads=4))


@in_zoo
def conformer() -> Workload:
    return speech_recognizer("Wav2Vec2ConformerForCTC", conv_depthwise_kernel_size=5, num_hidden_layers=1)


@in_zoo
def deepspeech() -> Workload:
    from torchaudio.models import DeepSpeech

    model = DeepSpeech(16, n_hidden=16, n_class=12, dropout=0.1)

    def loss(features: Tensor, frames: Tensor, letters: Tensor, lengths: Tensor) -> Tensor:
        return F.ctc_loss(model(features).transpose(0, 1), letters, frames, lengths)

    audio = {"features": torch.randn(2, 1, 12, 16), "frames": torch.tensor([12, 10])}
    return model, loss, audio | {"letters": torch.randint(1, 12, (2, 4)), "lengths": torch.tensor([4, 3])}


class GraphNetwork(nn.Module):
    """Passes messages along edges. Written out, since PyTorch Geometric does not import beside the newest PyTorch."""

    def __init__(self, width: int = 16) -> None:
        super().__init__()

        def update() -> nn.Module:
            return nn.Sequential(nn.Linear(2 * width, width), nn.LayerNorm(width), nn.ReLU(), nn.Dropout(0.1))

        self.embed, self.head = nn.Linear(9, width), nn.Linear(width, 4)
        self.messages, self.updates = (nn.ModuleList([update(), update()]) for _ in range(2))

    def forward(self, nodes: Tensor, edges: Tensor, graphs: Tensor, count: int) -> Tensor:
        x, (senders, receivers) = self.embed(nodes), edges
        for message, update in zip(self.messages, self.updates, strict=True):
            received = torch.zeros_like(x).index_add(0, receivers, message(torch.cat([x[senders], x[receivers]], 1)))
            x = update(torch.cat([x, received], 1))
        return self.head(x.new_zeros(count, x.shape[1]).index_add(0, graphs, x))


@in_zoo
def graph_network() -> Workload:
    model = GraphNetwork()

    def loss(nodes: Tensor, edges: Tensor, graphs: Tensor, labels: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(model(nodes, edges, graphs, len(labels)), labels)

    batch = {"nodes": torch.randn(24, 9), "edges": torch.randint(24, (2, 40)), "graphs": torch.arange(24) // 8}
    return model, loss, batch | {"labels": torch.rand(3, 4).round()}


@in_zoo
def translation() -> Workload:
    return from_transformers("MarianMTModel", padded_text(), decoder_vocab_size=VOCABULARY, **ENCODER_DECODER)


@in_zoo
def llama() -> Workload:
    tokens = torch.randint(VOCABULARY, (2, 8))
    return from_transformers("LlamaForCausalLM", {"input_ids": tokens, "labels": tokens.clone()}, **DECODER)


@in_zoo
def mixtral() -> Workload:
    return from_transformers("MixtralForCausalLM", padded_text(), num_local_experts=4, **DECODER)


@in_zoo
def whisper() -> Workload:
    batch = {"input_features": torch.randn(2, 8, 32), "labels": padded_text()["labels"]}
    sizes = {"num_mel_bins": 8, "max_source_positions": 16}
    return from_transformers("WhisperForConditionalGeneration", batch, **sizes, **ENCODER_DECODER)


@in_zoo
def wav2vec2() -> Workload:
    return speech_recognizer("Wav2Vec2ForCTC")


@in_zoo
def diffusion_unet() -> Workload:
    from diffusers import DDPMScheduler, UNet2DModel

    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    model = UNet2DModel(8, block_out_channels=(8, 16), layers_per_block=1, norm_num_groups=4, **blocks)
    scheduler = DDPMScheduler()

    def loss(images: Tensor) -> Tensor:
        noise, times = torch.randn_like(images), torch.randint(1000, (len(images),))
        return F.mse_loss(model(scheduler.add_noise(images, noise, times), times).sample, noise)

    return model, loss, {"images": torch.randn(2, 3, 8, 8)}


@in_zoo
def retinanet() -> Workload:
    from torchvision.models.detection import RetinaNet
    from torchvision.models.detection.anchor_utils import AnchorGenerator

    backbone: Any = nn.Sequential(nn.Conv2d(3, 8, 3, 4, 1), nn.ReLU(), nn.Conv2d(8, 8, 3, 2, 1))
    backbone.out_channels = 8
    model = RetinaNet(backbone, 3, min_size=32, max_size=32, anchor_generator=AnchorGenerator(((8, 16),)))

    def loss(images: Tensor, boxes: Tensor, labels: Tensor) -> Tensor:
        targets = [{"boxes": boxes[i], "labels": labels[i]} for i in range(len(images))]
        return torch.stack(list(model(list(images), targets).values())).sum()

    corners = 16 * torch.rand(2, 3, 2)
    boxes = torch.cat([corners, corners + 6 + 10 * torch.rand(2, 3, 2)], 2)
    return model, loss, {"images": torch.rand(2, 3, 32, 32), "boxes": boxes, "labels": torch.randint(3, (2, 3))}


@in_zoo
def bert() -> Workload:
    return from_transformers("BertForMaskedLM", padded_text(), **ENCODER)


@in_zoo
def gpt2() -> Workload:
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 8}
    return from_transformers("GPT2LMHeadModel", padded_text(), bos_token_id=1, eos_token_id=2, **sizes)


@in_zoo
def mamba() -> Workload:
    return from_transformers("MambaForCausalLM", padded_text(), hidden_size=16, num_hidden_layers=1, use_cache=False)


@in_zoo
def convnext() -> Workload:
    from timm.models import ConvNeXt

    return classifier(ConvNeXt(num_classes=10, depths=(1, 1, 1, 1), dims=(8, 8, 16, 16), drop_path_rate=0.1))


@in_zoo
def efficientnet() -> Workload:
    from timm import create_model

    return classifier(create_model("test_efficientnet", num_classes=10))


@in_zoo
def swin() -> Workload:
    from torchvision.models import SwinTransformer

    return classifier(SwinTransformer([4, 4], 16, [2, 1], [2, 2], [4, 4], num_classes=10))
