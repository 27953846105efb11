"""Prints the answers of fastembed and of sentence-transformers' ONNX back end, as JSON."""

import json
import sys

from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType
from sentence_transformers import CrossEncoder, SentenceTransformer

ONNX = {"backend": "onnx", "device": "cpu", "local_files_only": True}


def with_fastembed(folder, texts, pooling, output_name=None):
    name = f"local/{pooling.name}"
    is_pooled = pooling is not PoolingType.DISABLED
    TextEmbedding.add_custom_model(
        name, pooling, is_pooled, ModelSource(hf=name), dim=1, output_name=output_name
    )
    model = TextEmbedding(
        name, cache_dir="cache", specific_model_path=folder, local_files_only=True
    )
    return [row.tolist() for row in model.embed(texts)]


def answers(embedder, texts, reranker=None, pairs=()):
    found = {
        "encode": SentenceTransformer(embedder, **ONNX).encode(texts).tolist(),
        "fastembed mean": with_fastembed(embedder, texts, PoolingType.MEAN),
        "fastembed whole": with_fastembed(
            embedder, texts, PoolingType.DISABLED, "sentence_embedding"
        ),
    }
    if reranker:
        found["predict"] = CrossEncoder(reranker, **ONNX).predict(pairs).tolist()
    return found


if __name__ == "__main__":
    print(json.dumps(answers(**json.loads(sys.argv[1]))))
