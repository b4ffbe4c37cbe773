"""Between text and tokens: the tokenizer, the chat template, and printing a text as it grows."""

import datetime
import json

from .checkpoint import checkpoint_folder, read_file, read_json


def _refuse(message):
    raise ValueError(f"the chat template refuses these messages: {message}")


class Tokenizer:
    """Of a checkpoint in a folder, or on the Hugging Face hub."""

    def __init__(self, name):
        import tokenizers

        folder = checkpoint_folder(name)
        self.tokenizer = read_file(folder / "tokenizer.json", tokenizers.Tokenizer.from_file)
        settings = read_json(file) if (file := folder / "tokenizer_config.json").exists() else {}
        self.special_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, dict | str)
        }
        file = folder / "chat_template.jinja"
        self.template = file.read_text(encoding="utf-8") if file.exists() else settings.get("chat_template")
        if isinstance(self.template, list):
            self.template = {entry["name"]: entry["template"] for entry in self.template}.get("default")

    def encode(self, text):
        return self.tokenizer.encode(text).ids

    def decode(self, tokens):
        return self.tokenizer.decode(tokens)

    def encode_chat(self, messages):
        """The prompt for the assistant's answer to messages such as `{"role": "user", "content": "Hello"}`."""
        import jinja2.sandbox

        if not self.template:
            raise ValueError("the checkpoint has no chat template")
        # A template is a stranger's program, so it runs in Jinja's sandbox.
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.globals |= {"raise_exception": _refuse, "strftime_now": datetime.datetime.now().strftime}
        environment.filters["tojson"] = lambda value, **how: json.dumps(value, **{"ensure_ascii": False} | how)
        try:
            text = environment.from_string(self.template).render(
                messages=messages, tools=None, documents=None, add_generation_prompt=True, **self.special_tokens
            )
        except jinja2.TemplateError as error:
            raise ValueError(f"the chat template failed: {error}") from error
        return self.tokenizer.encode(text, add_special_tokens=False).ids  # the template has written them


def print_growing(texts):
    """Prints each new part of a text, given ever longer versions of it. A character that is cut short is held back."""
    shown, text = 0, ""
    for text in texts:
        whole = text.rstrip("\N{REPLACEMENT CHARACTER}")
        print(whole[shown:], end="", flush=True)
        shown = max(shown, len(whole))
    print(text[shown:])
