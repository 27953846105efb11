"""Saves any architecture of transformers tiny and untrained, with a tokenizer or processor."""

import json
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

WIDTH, HEADS, LAYERS, POSITIONS, SIDE = 32, 4, 2, 128, 64
PAD, START, END = 1, 0, 2
# Each config takes those of these settings that it has.
SMALL = {
    WIDTH: """hidden_size d_model n_embd dim embedding_size word_embed_proj_dim emb_dim embed_dim
        pooler_hidden_size output_hidden_size projection_dim""",
    2 * WIDTH: """intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim n_inner
        moe_intermediate_size ffn_hidden_size dff""",
    HEADS: """num_attention_heads n_head n_heads num_heads encoder_attention_heads
        decoder_attention_heads attention_heads num_local_experts num_experts rotary_dim
        num_conv_pos_embedding_groups""",
    WIDTH // HEADS: "head_dim d_kv num_queries num_conv_pos_embeddings",
    LAYERS: """num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers
        num_decoder_layers num_key_value_heads num_experts_per_tok""",
    POSITIONS: "max_position_embeddings n_positions max_target_positions max_seq_len",
    16: "sliding_window",
}
LABELS = ["O", "B-PLACE", "I-PLACE"]


def tokenizer(**settings):
    """A token for each byte."""
    pieces = ["<s>", "<pad>", "</s>", "<unk>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> $B:1 </s>:1", [("<s>", START), ("</s>", END)]
    )
    special = dict(zip(("bos_token", "pad_token", "eos_token", "unk_token"), pieces, strict=False))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special, **settings)


def config_of(model_type: str, **settings):
    usual = transformers.CONFIG_MAPPING[model_type]().to_dict()
    small = {name: size for size, names in SMALL.items() for name in names.split()}
    small |= {"image_size": SIDE}
    small |= {"vocab_size": len(tokenizer()), "pad_token_id": PAD, "decoder_start_token_id": START}
    small |= {"bos_token_id": START, "eos_token_id": END}
    own = {k: v for k, v in small.items() if k in usual and not isinstance(usual[k], list)}
    own |= {"layer_types": None} if "layer_types" in usual else {}
    own |= {"id2label": dict(enumerate(LABELS)), "architectures": []}
    return transformers.AutoConfig.for_model(model_type, **own | settings)


def save(folder: Path, auto_class: str, model_type: str, **settings) -> Path:
    """`auto_class` follows AutoModel in the class's name, as ForCausalLM does."""
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    if model_type == "vision-encoder-decoder":
        decoder = config_of(settings["decoder"], is_decoder=True, add_cross_attention=True)
        config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
            config_of(settings["encoder"]), decoder, decoder_start_token_id=START
        )
    else:
        config = config_of(model_type, **settings)
    model = getattr(transformers, f"AutoModel{auto_class}").from_config(config)
    for name, weight in model.named_parameters():
        # As initialized, the layers change so little that every input gives nearly one answer.
        if weight.ndim > 1 and weight[0].numel() > 1:
            fan_in = 4 if "embed" in name and weight.ndim == 2 else weight[0].numel()
            torch.nn.init.normal_(weight, std=fan_in**-0.5)
    if model.can_generate() and config.is_encoder_decoder:
        model.generation_config.decoder_start_token_id = START
    model.save_pretrained(folder)
    for processor in _processors(model, folder):
        processor.save_pretrained(folder)
    return folder


def _processors(model, folder: Path) -> list:
    config, takes = model.config, model.main_input_name
    if takes == "input_ids":
        return [tokenizer()]
    if takes == "input_features":
        extractor = transformers.WhisperFeatureExtractor(config.num_mel_bins, chunk_length=3)
        return [extractor, tokenizer()]
    if takes == "input_values":
        letters = ["<s>", "<pad>", "</s>", "<unk>", "|", *"ABCDEFGHIJKLMNOPQRSTUVWXYZ'"]
        (folder / "vocab.json").write_text(json.dumps({c: n for n, c in enumerate(letters)}))
        own = transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json")
        return [
            transformers.Wav2Vec2FeatureExtractor(),
            tokenizer() if model.can_generate() else own,
        ]
    if model.can_generate():
        return [transformers.ViTImageProcessorPil(size=SIDE), tokenizer()]
    return [_image_processor(config)]


def _image_processor(config):
    """The architecture's own, at a small size."""
    from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

    name = IMAGE_PROCESSOR_MAPPING_NAMES.get(config.model_type, {}).get("pil")
    processor_class = getattr(transformers, name or "ViTImageProcessorPil")
    usual, sizes = processor_class(), {}
    for setting in ("size", "crop_size"):
        if keys := dict(getattr(usual, setting, None) or {}):
            sizes[setting] = {key: 2 * SIDE if key == "longest_edge" else SIDE for key in keys}
    return processor_class(**sizes)
