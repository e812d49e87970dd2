"""Tiny transformers models of several families, with their inputs."""

import pytest
import torch
from torch import nn

tf = pytest.importorskip("transformers")

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 32}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 8, "use_cache": False}
IMAGE = SIZES | {"image_size": 8, "patch_size": 4}
IDS = torch.randint(3, 30, (4, 12), generator=torch.Generator().manual_seed(0))
NOISE = torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))
WORDS, PAIRS = {"input_ids": IDS}, {"input_ids": IDS, "decoder_input_ids": IDS}


def t5_config():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_heads": 2}
    return tf.T5Config(vocab_size=32, decoder_start_token_id=0, use_cache=False, **sizes)


def t5():
    return tf.T5ForConditionalGeneration(t5_config())


def llama(**more):
    return tf.LlamaForCausalLM(tf.LlamaConfig(**DECODER | more))


def experts():
    """Its routers stay FP32 in BF16 too, and its checkpoint has another layout than the model."""
    routing = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    return tf.Glm4MoeForCausalLM(tf.Glm4MoeConfig(**DECODER, **routing))


def whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()}
    marks = {f"{mark}_token_id": 1 for mark in ("pad", "bos", "eos", "decoder_start")}
    sizes |= {"vocab_size": 32, "d_model": 16, "num_mel_bins": 24, "max_source_positions": 4}
    return tf.WhisperForConditionalGeneration(tf.WhisperConfig(**sizes, **marks))


def paligemma():
    """It has a configuration for each part, and notes one's dtype as it is built."""
    text = {"model_type": "gemma", **DECODER}
    vision = {"model_type": "siglip_vision_model", **IMAGE}
    sizes = {"projection_dim": 16, "hidden_size": 16, "vocab_size": 32, "image_token_index": 31}
    config = tf.PaliGemmaConfig(text_config=text, vision_config=vision, **sizes)
    return tf.PaliGemmaForConditionalGeneration(config)


FAMILIES = {
    "t5": (t5, PAIRS),
    "llama": (llama, WORDS),
    "experts": (experts, WORDS),
    "gpt2": (lambda: tf.GPT2LMHeadModel(tf.GPT2Config(**TEXT)), WORDS),
    "mamba": (lambda: tf.MambaForCausalLM(tf.MambaConfig(**TEXT)), WORDS),
    "bert": (lambda: tf.BertForTokenClassification(tf.BertConfig(**TEXT)), WORDS),
    "vit": (lambda: tf.ViTForImageClassification(tf.ViTConfig(**IMAGE)), {"pixel_values": NOISE}),
    "whisper": (whisper, {"input_features": NOISE.flatten(1, 2), "decoder_input_ids": IDS}),
    "paligemma": (
        paligemma,
        {"input_ids": nn.functional.pad(IDS, (4, 0), value=31), "pixel_values": NOISE},
    ),
}


class PooledHead(nn.Module):
    """Its mask makes the mean FP32, so its head runs just as it is."""

    def __init__(self, inner, head):
        super().__init__()
        self.inner, self.head = inner, head

    def forward(self, input_ids):
        return self.head(
            (self.inner(input_ids).logits * (input_ids > 5).float()[..., None]).mean(1)
        )
