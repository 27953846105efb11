"""Exports tiny models of many architectures with the transformers plugin."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import tiny_transformers
import verdicts
from census import answers_of, reason, save_verdicts

# For each auto class, the types of model.
ARCHITECTURES = {
    "": "bert mpnet modernbert nomic_bert dinov2 ijepa",
    "ForSequenceClassification": """albert camembert convbert data2vec-text deberta deberta-v2
        distilbert electra roberta roformer""",
    "ForTokenClassification": "ernie megatron-bert mobilebert rembert xlm-roberta",
    "ForCausalLM": """biogpt bloom codegen cohere falcon gemma gemma2 gemma3_text gpt2 gpt_bigcode
        gpt_neox gptj granite llama mamba mistral mixtral mpt olmo2 opt phi phi3 qwen2 qwen3 smollm3
        stablelm starcoder2""",
    "ForSeq2SeqLM": "bart blenderbot m2m_100 marian mbart mt5 pegasus t5",
    "ForImageClassification": """beit convnext convnextv2 deit mobilenet_v2 mobilevit poolformer
        regnet resnet swin vit""",
    "ForObjectDetection": "conditional_detr detr yolos",
    "ForImageTextToText": "vision-encoder-decoder",
    "ForCTC": "hubert wav2vec2 wavlm",
    "ForSpeechSeq2Seq": "whisper",
}
STAGES = {"depths": [1, 1, 1, 1], "hidden_sizes": [8, 16, 24, 32]}
WAVES = {"vocab_size": 32, "conv_dim": [16] * 7}
BACKBONE = {"backbone_config": {"model_type": "resnet", "out_features": ["stage4"], **STAGES}}
# What the types need beyond the usual small settings.
SETTINGS = {
    **dict.fromkeys(["convnext", "convnextv2", "poolformer", "resnet"], STAGES),
    **dict.fromkeys(["hubert", "wav2vec2", "wavlm"], WAVES),
    **dict.fromkeys(["detr", "conditional_detr"], BACKBONE),
    "marian": {"decoder_vocab_size": 260, "forced_eos_token_id": 2},
    "mobilenet_v2": {"depth_multiplier": 0.25},
    "mobilevit": {"hidden_sizes": [16, 16, 16]},
    "regnet": STAGES | {"groups_width": 8},
    "swin": {"depths": [1, 2], "num_heads": [2, 4], "window_size": 4},
    "vision-encoder-decoder": {"encoder": "vit", "decoder": "trocr"},
    "whisper": {"max_source_positions": 150, "begin_suppress_tokens": [2]},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the batch.")
    parser.add_argument("--only", default="", help="a regular expression for the types")
    parser.add_argument("--keep", type=Path, help="a folder for the models and their files")
    verdicts.add_flag(parser)
    arguments, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder, models = Path(arguments.keep or temporary).absolute(), []
        for auto_class, names in ARCHITECTURES.items():
            for name in filter(re.compile(arguments.only).search, names.split()):
                saved = folder / "models" / name
                if not saved.exists():
                    tiny_transformers.save(saved, auto_class, name, **SETTINGS.get(name, {}))
                options = {"model": str(saved)}
                models.append({"name": name, "plugin": "transformers", "options": options})
        (zoo := folder / "census.yaml").write_text(json.dumps({"format": 1, "models": models}))
        command = [sys.executable, "-m", "onnxport", "batch", zoo, "--json", *flags]
        told = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
    save_verdicts(arguments.verdicts, told["models"])
    print("| Type | Outcome | Seconds | Answers, or the reason |\n" + "|---" * 4 + "|")
    for model in told["models"]:
        said = answers_of(model["result"]) if model["status"] == "verified" else reason(model)
        print(f"| {model['name']} | {model['status']} | {model['seconds']:.0f} | {said} |")


if __name__ == "__main__":
    main()
