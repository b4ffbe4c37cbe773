"""The command line."""

import argparse

import ctm_py as ctm

from .checkpoint import checkpoint_folder, read_json, stop_tokens
from .config import Config
from .model import Decoder
from .quantization import ON_LOAD
from .text import Tokenizer, print_growing


def _parser():
    parser = argparse.ArgumentParser(description="Continues or answers each prompt with a Llama or Qwen model.")
    parser.add_argument("prompts", nargs="+", metavar="PROMPT")
    parser.add_argument("--model", default="Qwen/Qwen3-0.6B", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--chat", action="store_true", help="answer each prompt as a message, by the chat template")
    parser.add_argument("--system", metavar="TEXT", help="a system message; it implies --chat")
    parser.add_argument("--tokens", type=int, default=64, help="the most to add")
    parser.add_argument("--temperature", type=float, default=0.0, help="0 always takes the likeliest token")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", choices=("bf16", "f16"), default="bf16")
    parser.add_argument("--quantize", choices=ON_LOAD, help="round the layers' weights to this format on loading")
    return parser


def _generate(options):
    """The first text is printed as it grows, and the others after it."""
    folder = checkpoint_folder(options.model)
    Config.parse(read_json(folder / "config.json"))  # the wrong kind of model is the first thing to say
    tokenizer = Tokenizer(folder)
    if options.chat or options.system is not None:
        system = [] if options.system is None else [{"role": "system", "content": options.system}]
        prompts = [tokenizer.encode_chat([*system, {"role": "user", "content": text}]) for text in options.prompts]
        echoes: list[list[int]] = [[] for _ in prompts]
    else:
        echoes = prompts = [*map(tokenizer.encode, options.prompts)]
    device = "cuda" if ctm.gpu_target() else None
    model = Decoder.load(folder, torch_device=device, dtype=options.dtype, quantize=options.quantize)
    stop = stop_tokens(folder)
    latest: list[list[int]] = []

    def first_text():
        for texts in model.stream(prompts, options.tokens, options.temperature, options.seed, stop):
            latest[:] = (echo + text for echo, text in zip(echoes, texts, strict=True))
            yield tokenizer.decode(latest[0])

    print_growing(first_text())
    for tokens in latest[1:]:
        print(tokenizer.decode(tokens))


def main(arguments=None):
    parser = _parser()
    options = parser.parse_args(arguments)
    if ctm.gpu_target() is None:
        print("There is no GPU, so the kernels run in the simulator, which is slow for all but tiny models.")
    try:
        _generate(options)
    except (OSError, ValueError) as error:
        parser.exit(1, f"{options.model}: {error}\n")
    except ModuleNotFoundError as error:
        parser.exit(1, f"{error}. The decoder needs the `models` extra: pip install -e '.[models]'\n")
