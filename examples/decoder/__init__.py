"""A decoder for the Llama and Qwen families, whose every step on the device is a cute-py kernel.

It needs the `models` extra. From the repository's root:

    python -m examples.decoder "What is the capital of France?" --chat --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

from .config import Config
from .generation import Generation
from .model import Decoder
from .text import Tokenizer

__all__ = ["Config", "Decoder", "Generation", "Tokenizer"]
