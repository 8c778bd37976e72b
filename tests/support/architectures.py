"""Small configurations of well-known architectures, without dropout. Each gives (model, loss(model, batch), draw)."""

import torch
import torch.nn.functional as F
from torch import nn


def classifier(model, size=32, channels=3):
    for module in model.modules():
        if isinstance(module, nn.Dropout) or type(module).__name__ == "StochasticDepth":
            module.p = 0.0

    def draw():
        return {"x": torch.randn(4, channels, size, size), "y": torch.randint(10, (4,))}

    return model, lambda model, batch: F.cross_entropy(model(batch["x"]), batch["y"]), draw


def vision(name, *args, size=32, **options):
    def make():
        from torchvision import models

        return classifier(getattr(models, name)(*args, num_classes=10, **options), size)

    return make


def from_timm(name, size=32, **options):
    def make():
        import timm

        return classifier(timm.create_model(name, num_classes=10, **options), size)

    return make


def text():
    ids = torch.randint(3, 64, (2, 8))
    mask = (torch.arange(8) < torch.tensor([[8], [6]])).long()
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def pixels():
    return {"pixel_values": torch.randn(2, 3, 32, 32), "labels": torch.randint(2, (2,))}


def spectrograms():
    return {"input_features": torch.randn(2, 8, 32), "labels": torch.randint(3, 64, (2, 6))}


def waves():
    return {"input_values": torch.randn(2, 400), "labels": torch.randint(2, (2,))}


def from_transformers(name, draw, dropout=False, **options):
    def make():
        import transformers

        cls = getattr(transformers, name)
        config = cls.config_class(**options)
        for key, value in config.to_dict().items():
            if not dropout and "drop" in key and isinstance(value, float):
                setattr(config, key, 0.0)
        return cls(config), lambda model, batch: model(**batch).loss, draw

    return make


def transformer():
    def draw():
        return {"source": torch.randn(2, 6, 16), "target": torch.randn(2, 5, 16)}

    def loss(model, batch):
        mask = nn.Transformer.generate_square_subsequent_mask(5)
        return F.mse_loss(model(batch["source"], batch["target"], tgt_mask=mask), batch["target"])

    return nn.Transformer(16, 2, 1, 1, 32, dropout=0.0, batch_first=True), loss, draw


SMALL = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
DECODER = SMALL | {"num_key_value_heads": 2, "pad_token_id": 0}
TWO_SIDED = {
    "vocab_size": 64, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": 2,
    "decoder_attention_heads": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "pad_token_id": 0, "bos_token_id": 1,
    "eos_token_id": 2, "decoder_start_token_id": 1,
}  # fmt: skip

ARCHITECTURES = {
    "densenet": vision("DenseNet", 8, (2, 2), 16),
    "shufflenet": vision("shufflenet_v2_x0_5", size=64),
    "squeezenet": vision("squeezenet1_1", size=64),
    "swin": vision("SwinTransformer", [4, 4], 16, [2, 2], [2, 2], [4, 4]),
    "convnext": from_timm("test_convnext"),
    "efficientnet": from_timm("test_efficientnet"),
    "nfnet": from_timm("test_nfnet"),
    "mixer": from_timm("mixer_s16_224", img_size=32),
    "byobnet": from_timm("test_byobnet"),
    "eva": from_timm("eva02_tiny_patch14_224", size=28, img_size=28, depth=2),
    "nn_transformer": transformer,
    "t5": from_transformers(
        "T5ForConditionalGeneration", text, vocab_size=64, d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2,
        decoder_start_token_id=0,
    ),
    "bart": from_transformers("BartForConditionalGeneration", text, **TWO_SIDED),
    "whisper": from_transformers(
        "WhisperForConditionalGeneration", spectrograms, num_mel_bins=8, max_source_positions=16, **TWO_SIDED
    ),
    "wav2vec2": from_transformers(
        "Wav2Vec2ForSequenceClassification", waves, conv_dim=(8, 8), conv_stride=(5, 4), conv_kernel=(10, 4),
        num_conv_pos_embeddings=4, num_conv_pos_embedding_groups=2, apply_spec_augment=False, **SMALL,
    ),
    "roberta": from_transformers("RobertaForMaskedLM", text, **SMALL),
    "deberta": from_transformers("DebertaV2ForMaskedLM", text, relative_attention=True, **SMALL),
    "mistral": from_transformers("MistralForCausalLM", text, sliding_window=4, **DECODER),
    "gemma2": from_transformers("Gemma2ForCausalLM", text, head_dim=8, sliding_window=4, **DECODER),
    "qwen3": from_transformers("Qwen3ForCausalLM", text, head_dim=8, **DECODER),
    "opt": from_transformers("OPTForCausalLM", text, ffn_dim=48, word_embed_proj_dim=32, **SMALL),
    "bloom": from_transformers("BloomForCausalLM", text, vocab_size=64, hidden_size=32, n_layer=2, n_head=4),
    "mamba": from_transformers("MambaForCausalLM", text, vocab_size=64, hidden_size=16, num_hidden_layers=1),
    "mixtral": from_transformers("MixtralForCausalLM", text, num_local_experts=4, **DECODER),
    "dinov2": from_transformers("Dinov2ForImageClassification", pixels, image_size=48, patch_size=8, **SMALL),
}  # fmt: skip
