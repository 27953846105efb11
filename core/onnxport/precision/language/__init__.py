"""Smaller files of language models: weights of 4 or 8 bits, or fp16, judged on whole texts."""
