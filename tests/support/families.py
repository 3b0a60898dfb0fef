"""Tiny models of the families in `transformers` and `peft`, with random weights, and batches for them."""

import os
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
import transformers as hf

WORDS = 50
ENCODER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
DECODER = ENCODER | {"vocab_size": WORDS, "num_attention_heads": 4, "num_key_value_heads": 2}
VISION = ENCODER | {"image_size": 12, "patch_size": 4}
TOKENS = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SEQ2SEQ = TOKENS | {"d_model": 16, "decoder_start_token_id": 1}
for side in ("encoder", "decoder"):
    SEQ2SEQ |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 24}


class Family(NamedTuple):
    """`batch` gives the keyword arguments for some rows and a length. `varying` names the sizes of their axes."""

    build: Callable
    batch: Callable
    varying: dict | None = None
    is_training: bool = False


def padding(rows, length):
    """A mask whose first row is full, and whose last is about half."""
    return (torch.arange(length) < torch.linspace(length, length // 2 + 1, rows)[:, None]).long()


def text(rows, length):
    mask = padding(rows, length)
    return {"input_ids": torch.randint(3, WORDS, (rows, length)) * mask, "attention_mask": mask}


def targets(rows, length):
    return torch.randint(3, WORDS, (rows, length)).masked_fill(padding(rows, length) == 0, -100)


def classified_text(rows, length):
    return text(rows, length) | {"labels": torch.randint(3, (rows,))}


def text_pairs(rows, length):
    return classified_text(rows, length) | {"token_type_ids": torch.randint(2, (rows, length))}


def labelled_text(rows, length):
    return text(rows, length) | {"labels": targets(rows, length)}


def prompts(rows, length):
    """Padded on the left, as for generation, so that some queries see no key."""
    return {name: tensor.flip(1) for name, tensor in labelled_text(rows, length).items()}


def translations(rows, length):
    return text(rows, length) | {"labels": targets(rows, length - 2)}


def spectrograms(rows, length):
    return {"input_features": torch.randn(rows, 6, 20), "labels": targets(rows, length)}


def waves(rows, length):
    mask = padding(rows, 16 * length)
    return {"input_values": torch.randn(mask.shape), "attention_mask": mask, "labels": torch.randint(3, (rows,))}


def images(size):
    return lambda rows, _: {"pixel_values": torch.randn(rows, 3, size, size), "labels": torch.randint(3, (rows,))}


def captions(rows, length):
    batch = text(rows, length)
    batch["input_ids"][range(rows), batch["attention_mask"].sum(1) - 1] = WORDS - 1
    return batch | {"pixel_values": torch.randn(rows, 3, 12, 12), "return_loss": True}


def made(model, **options):
    def build():
        cls = getattr(hf, model)
        return cls(cls.config_class(**options))

    return build


def gpt2():
    model = made("GPT2LMHeadModel", **TOKENS, n_embd=16, n_layer=1, n_head=2)()
    # Otherwise it logs a warning, at which Dynamo breaks the graph.
    model.loss_type = "ForCausalLM"
    return model


def lora():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_alpha=6, target_modules=["q_proj", "v_proj", "down_proj"])
    return peft.get_peft_model(made("LlamaForCausalLM", **DECODER)(), config)


SENTENCES = {0: "rows", 1: "length"}
TEXT = {"input_ids": SENTENCES, "attention_mask": SENTENCES}
ROWS = {0: "rows"}

FAMILIES = {
    "bert": Family(
        made(
            "BertForSequenceClassification",
            **ENCODER,
            vocab_size=WORDS,
            num_labels=3,
            problem_type="single_label_classification",
        ),
        text_pairs,
        TEXT | {"token_type_ids": SENTENCES, "labels": ROWS},
    ),
    "roberta": Family(made("RobertaForMaskedLM", **ENCODER, **TOKENS), labelled_text),
    "distilbert": Family(
        made(
            "DistilBertForSequenceClassification", **TOKENS, dim=16, n_layers=1, n_heads=2, hidden_dim=24, num_labels=3
        ),
        classified_text,
    ),
    "gpt2": Family(gpt2, labelled_text),
    "llama": Family(made("LlamaForCausalLM", **DECODER), prompts, TEXT | {"labels": SENTENCES}),
    "qwen2": Family(
        made("Qwen2ForCausalLM", **DECODER, use_sliding_window=True, sliding_window=3, max_window_layers=0),
        labelled_text,
    ),
    "qwen3": Family(made("Qwen3ForCausalLM", **DECODER, head_dim=6, tie_word_embeddings=True), labelled_text),
    "t5": Family(
        made(
            "T5ForConditionalGeneration",
            **TOKENS,
            decoder_start_token_id=0,
            d_model=16,
            d_kv=4,
            d_ff=24,
            num_layers=1,
            num_heads=2,
            relative_attention_num_buckets=8,
            relative_attention_max_distance=10,
        ),
        translations,
        TEXT | {"labels": {0: "rows", 1: "answer"}} if os.environ.get("GRADKILN_TEST_SWEEP") else None,
    ),
    "bart": Family(made("BartForConditionalGeneration", **SEQ2SEQ), translations),
    "whisper": Family(
        made("WhisperForConditionalGeneration", **SEQ2SEQ, num_mel_bins=6, max_source_positions=10), spectrograms
    ),
    "wav2vec2": Family(
        made(
            "Wav2Vec2ForSequenceClassification",
            **ENCODER,
            conv_dim=(8, 8),
            conv_kernel=(10, 3),
            conv_stride=(5, 2),
            num_conv_pos_embeddings=4,
            num_conv_pos_embedding_groups=2,
            classifier_proj_size=8,
            num_labels=3,
        ),
        waves,
    ),
    "vit": Family(made("ViTForImageClassification", **VISION, num_labels=3), images(12)),
    # Images of another size than the configuration's make it resize its position embeddings.
    "dinov2": Family(made("Dinov2ForImageClassification", **VISION, mlp_ratio=2, num_labels=3), images(16)),
    "clip": Family(
        made(
            "CLIPModel",
            text_config=ENCODER | TOKENS | {"eos_token_id": WORDS - 1},
            vision_config=VISION,
            projection_dim=8,
        ),
        captions,
    ),
    "resnet": Family(
        made("ResNetForImageClassification", embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], num_labels=3),
        images(32),
        {"pixel_values": ROWS, "labels": ROWS},
        is_training=True,
    ),
    "efficientnet": Family(
        made(
            "EfficientNetForImageClassification",
            width_coefficient=0.25,
            depth_coefficient=1.0,
            kernel_sizes=[3, 5],
            in_channels=[32, 32],
            out_channels=[32, 64],
            strides=[1, 2],
            num_block_repeats=[1, 2],
            expand_ratios=[1, 2],
            hidden_dim=320,
            num_labels=3,
        ),
        images(16),
    ),
    "lora": Family(lora, labelled_text),
}


def randomized(family):
    """Return a family's model. The usual zeros and ones would hide a bias, a scale or an adapter that is dropped."""
    torch.manual_seed(0)
    model = family.build().train(family.is_training)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim > 1:
                parameter.normal_(0, parameter[0].numel() ** -0.5)
            else:
                parameter.normal_(0 if name.endswith("bias") else 1, 0.2)
        for name, buffer in model.named_buffers():
            if "running_" in name or name.endswith("logits_bias"):
                buffer.uniform_(0.5, 1.5)
    return model
