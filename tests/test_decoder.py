"""examples/decoder against `transformers`. All but two tests have random weights."""

import importlib
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from arrays import aligned
from int4_formats import Layer

from cute_py.kernels import dequantize

ROOT = Path(__file__).parent.parent
qwen3 = SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / "qwen3.py")))  # it puts the package on the path
decoder = importlib.import_module("decoder")

TINY = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 64}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.15}
LARGER = {"vocab_size": 32003, "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 4, "head_dim": 128}
LARGER |= {"num_attention_heads": 16, "num_key_value_heads": 8, "initializer_range": 0.03}
CONTEXT = {"factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **CONTEXT}
YARN = {"rope_type": "yarn", **CONTEXT}
FAMILIES = {
    "llama": {"rope_scaling": LLAMA3, "tie_word_embeddings": True},
    "llama with biases": {"rope_scaling": {"type": "linear", "factor": 3.0}, "attention_bias": True, "mlp_bias": True},
    "qwen2": {"rope_scaling": YARN},
    "qwen3": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "mlp_only_layers": [1]},
    "mixtral": {"num_local_experts": 3, "num_experts_per_tok": 2},
}


def saved_model(folder, config, family="qwen3", **saving):
    """In f32, with weights that the checkpoint's bf16 holds exactly."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family.split()[0], **json.loads(json.dumps(config | FAMILIES[family])))
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for name, weight in model.named_parameters():
        if "norm" in name:  # they start as ones, which would hide a mix-up
            weight.uniform_(0.5, 1.5)
        elif "bias" in name:
            weight.uniform_(-0.5, 0.5)
    for weight in model.parameters():
        weight.data = weight.data.bfloat16()
    model.save_pretrained(folder, **saving)
    return model.float().eval()


def check_logits(texts, reference, prompts, tolerance):
    """Those that each text's last token was picked by."""
    torch = pytest.importorskip("torch")
    for prompt, new, logits in zip(prompts, texts.new_tokens(), np.array(texts.logits.tolist()), strict=True):
        wanted = reference(torch.tensor([prompt + new[:-1]]), logits_to_keep=1).logits[0, -1].numpy()
        assert np.linalg.norm(logits - wanted) < tolerance * np.linalg.norm(wanted)
        assert new[-1] == logits.argmax()


@pytest.mark.parametrize(
    ("family", "layers", "lengths"),
    [
        pytest.param("qwen3", 2, (16, 2), marks=pytest.mark.slow),
        pytest.param("qwen2", 1, (5,), marks=pytest.mark.slow),
        pytest.param("llama with biases", 1, (1, 1, 1, 1, 5), marks=pytest.mark.slow),
        ("llama", 1, (3,)),
    ],
)
def test_logits_in_the_simulator(tmp_path, family, layers, lengths):
    reference = saved_model(tmp_path, {**TINY, "num_hidden_layers": layers}, family, max_shard_size="60KB")
    prompts = [np.random.default_rng(at).integers(50, size=length).tolist() for at, length in enumerate(lengths)]
    texts = decoder.Generation(decoder.Decoder.load(tmp_path, torch_device="cpu", dtype="f16"), prompts, 2)
    check_logits(texts, reference, prompts, 4e-3)
    texts.step()
    check_logits(texts, reference, prompts, 4e-3)


def quantized_checkpoint(folder, reference, settings):
    """It replaces the saved weights, and gives the reference the values that the new ones stand for."""
    torch, tensors = pytest.importorskip("torch"), decoder.checkpoint.read_weights(folder)
    mixture, live = decoder.Config.parse(reference.config.to_dict()).mixture, reference.state_dict()
    live = mixture.as_in_a_checkpoint(live) if mixture else live
    for seed, name in enumerate([name for name in tensors if name.endswith("_proj.weight")]):
        weight, flags = live[name], (not settings.get("sym"), settings.get("desc_act"))
        layer = Layer(weight.shape, settings["group_size"], *flags, seed=seed, step=weight.std().item() / 6)
        stored = layer.awq() if settings["quant_method"] == "awq" else layer.gptq(settings.get("format", "gptq"))
        tensors |= {name.replace("weight", part): array for part, array in stored.items()}
        del tensors[name]
        weight.copy_(torch.from_numpy(layer.values))
    pytest.importorskip("safetensors.numpy").save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"bits": 4, **settings}}))


def check_two_tokens(folder, reference, device, **keywords):
    if device == "gpu" and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("this torch has no CUDA")
    model = decoder.Decoder.load(folder, torch_device="cuda" if device == "gpu" else "cpu", dtype="f16", **keywords)
    reference, prompts = reference(model), [[4, 9, 2], [7]]
    texts = decoder.Generation(model, prompts, 3)
    check_logits(texts, reference, prompts, 4e-3)
    texts.step_and_capture()() if device == "gpu" else texts.step()
    check_logits(texts, reference, prompts, 4e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "gptq", "group_size": 32, "desc_act": True, "sym": False},
        {"quant_method": "awq", "group_size": 32, "version": "GEMM", "zero_point": True},
    ],
)
def test_gptq_and_awq_checkpoints(tmp_path, device, settings):
    reference = saved_model(tmp_path, {**TINY, "num_hidden_layers": 1}, "qwen2")
    quantized_checkpoint(tmp_path, reference, settings)
    check_two_tokens(tmp_path, lambda _: reference, device)


@pytest.mark.slow
def test_zero_points_of_8_and_a_g_idx_in_order_are_dropped(tmp_path):
    reference = saved_model(tmp_path, {**TINY, "num_hidden_layers": 1}, "qwen2")
    quantized_checkpoint(
        tmp_path, reference, {"quant_method": "gptq", "group_size": -1, "sym": True, "format": "gptq_v2"}
    )
    down = decoder.Decoder.load(tmp_path, dtype="f16").layers[0].down
    assert down.zeros is None and down.order is None
    np.testing.assert_array_equal(dequantize(down), reference.model.layers[0].mlp.down_proj.weight)


@pytest.mark.slow
def test_quantising_on_load(tmp_path, device):
    reference, torch = saved_model(tmp_path, {**TINY, "num_hidden_layers": 1}, "qwen2"), pytest.importorskip("torch")

    def with_its_weights(model):
        ours, (attention, mlp) = model.layers[0], (reference.model.layers[0].self_attn, reference.model.layers[0].mlp)
        theirs = [attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj, mlp.up_proj, mlp.gate_proj]
        qkv, *others = (
            dequantize(weights).cpu() for weights in (ours.qkv, ours.attention_out, ours.up, ours.gate, ours.down)
        )
        for linear, values in zip([*theirs, mlp.down_proj], [*qkv.split([128, 64, 64]), *others], strict=True):
            assert 0.02 < torch.dist(values, linear.weight) / linear.weight.norm() < 0.15
            linear.weight.copy_(values)
        return reference

    check_two_tokens(tmp_path, with_its_weights, device, quantize="int4")


@pytest.mark.slow
@pytest.mark.parametrize(("family", "layers"), [("qwen3_moe", 2), ("mixtral", 1)])
def test_a_mixture_of_experts(tmp_path, device, family, layers):
    reference = saved_model(tmp_path, {**TINY, "num_hidden_layers": layers}, family)
    check_two_tokens(tmp_path, lambda _: reference, device)
    saved = decoder.Decoder.load(tmp_path, torch_device="cpu").layers[0].experts
    live = decoder.Decoder(reference.config.to_dict(), reference.state_dict(), "cpu").layers[0].experts
    assert all(a.equal(b) for a, b in zip(saved[:3], live[:3], strict=True)) and saved[3:] == live[3:]


@pytest.mark.slow
def test_experts_of_a_gptq_checkpoint(tmp_path, device):
    reference = saved_model(tmp_path, {**TINY, "num_hidden_layers": 1}, "qwen3_moe")
    quantized_checkpoint(tmp_path, reference, {"quant_method": "gptq", "group_size": 32, "sym": False})
    check_two_tokens(tmp_path, lambda _: reference, device)


def test_a_quantised_checkpoint_that_does_not_fit_is_refused(tmp_path):
    reference = saved_model(tmp_path, {**TINY, "num_hidden_layers": 1}, "qwen2")
    quantized_checkpoint(tmp_path, reference, {"quant_method": "gptq", "group_size": 32, "desc_act": True})
    config, tensors = json.loads((tmp_path / "config.json").read_text()), decoder.checkpoint.read_weights(tmp_path)
    up, gate = (f"model.layers.0.mlp.{name}_proj.g_idx" for name in ("up", "gate"))
    cases = {
        "gptq's bits = 4, not 8": ({"bits": 8}, {}),
        "'gptq_v2', not 'marlin'": ({"checkpoint_format": "marlin"}, {}),
        "awq's version = 'gemm', not 'gemv'": ({"quant_method": "awq", "version": "gemv"}, {}),
        "a power of two from 32, not 16": ({"group_size": 16}, {}),
        r"q_proj.qzeros is \(2, 16\), but the configuration makes it \(1, 16\)": ({"group_size": 64}, {}),
        "must have the same g_idx": ({}, {up: tensors[up][::-1]}),
        "must put 32 inputs in each group": ({}, dict.fromkeys((up, gate), 2 * tensors[up])),
    }
    for message, (settings, changed) in cases.items():
        with pytest.raises(ValueError, match=message):
            decoder.Decoder(
                config | {"quantization_config": config["quantization_config"] | settings}, tensors | changed
            )


def check_checkpoint(folder, text, new_tokens, dtype, **keywords):
    """Against `transformers` in f32: the same tokens, and logits at most twice as far off as its own in `dtype`."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    tokenizer, theirs = decoder.Tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)
    prompt, chat = tokenizer.encode(text), [{"role": "user", "content": "Où est Paris ?"}]
    assert prompt == theirs(text)["input_ids"]
    assert tokenizer.encode_chat(chat) == theirs.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]

    texts = decoder.Generation(decoder.Decoder.load(folder, dtype=dtype, **keywords), [prompt], new_tokens)
    logits = texts.logits.tolist()
    while len(logits) < new_tokens:
        texts.step()
        logits += texts.logits.tolist()
    (new,) = texts.new_tokens()

    def their_logits(dtype):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).requires_grad_(False)
        return model(torch.tensor([prompt + new[:-1]]), logits_to_keep=new_tokens).logits[0].float().numpy()

    exact = their_logits("float32")
    ours, peers = (
        np.linalg.norm(got - exact, axis=1) / np.linalg.norm(exact, axis=1) for got in (logits, their_logits(dtype))
    )
    print(f"{tokenizer.decode(prompt + new)!r} in {dtype}. Relative errors: ours {ours}, theirs {peers}")
    assert new == exact.argmax(1).tolist() and ours.mean() < 2 * peers.mean()


@pytest.mark.slow
def test_smollm2_in_the_simulator():
    pytest.importorskip("huggingface_hub")
    try:
        folder = qwen3.checkpoint_folder("HuggingFaceTB/SmolLM2-135M-Instruct")
    except OSError as error:
        pytest.skip(str(error))
    check_checkpoint(folder, "Once upon", 2, "bfloat16", simulator={"check": False})


@pytest.mark.skipif("CUTE_PY_CHECKPOINT" not in os.environ, reason="CUTE_PY_CHECKPOINT names no model")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_checkpoint_of_your_choice(device, dtype):
    folder, torch_device = (
        qwen3.checkpoint_folder(os.environ["CUTE_PY_CHECKPOINT"]),
        "cuda" if device == "gpu" else None,
    )
    check_checkpoint(folder, "The capital of France is", 8, dtype, torch_device=torch_device)


@pytest.mark.parametrize(
    "scaling",
    [
        None,
        {"type": "linear", "factor": 2.5},
        {**LLAMA3, "factor": 32.0, "original_max_position_embeddings": 8192},
        {"type": "yarn", "factor": 4.0},
        {**YARN, "original_max_position_embeddings": 4096, "beta_fast": 16.0, "beta_slow": 2.0, "truncate": False},
        {**YARN, "mscale": 1.5, "mscale_all_dim": 0.5},
        {**YARN, "attention_factor": 1.25},
    ],
)
def test_rope_tables_from_an_older_config(scaling):
    torch, llama = pytest.importorskip("torch"), pytest.importorskip("transformers.models.llama.modeling_llama")
    settings = {**TINY, "rope_theta": 5e5, "rope_scaling": scaling, "max_position_embeddings": 32768}
    rope = decoder.Config.parse({**settings, "model_type": "llama"}).rope
    theirs = llama.LlamaRotaryEmbedding(llama.LlamaConfig(**json.loads(json.dumps(settings))))
    wanted = theirs(torch.zeros(1), torch.arange(3000)[None])
    for table, exact in zip(decoder.rope.rope_tables(rope, 64, 3000), wanted, strict=True):
        np.testing.assert_allclose(table, exact[0, :, :32], atol=5e-4)  # their angles are rounded to f32


def save_tokenizer(folder, **settings):
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(50)}, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return tokenizer


TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% if message.role == "tool" %}{{ raise_exception("no tools") }}{% endif %}
    {{ "w2" if message.role == "system" else "w3" }} {{ message.content }}
{% endfor %}
{% if add_generation_prompt %}w4{% endif %}"""


def test_chat_templates(tmp_path):
    def encoded(role="user", **settings):
        save_tokenizer(tmp_path, bos_token={"content": "w1"}, **settings)
        return decoder.Tokenizer(tmp_path).encode_chat([{"role": role, "content": "w9 w8"}])

    assert encoded(chat_template=TEMPLATE) == [1, 3, 9, 8, 4]
    assert encoded(chat_template=[{"name": "default", "template": TEMPLATE}]) == [1, 3, 9, 8, 4]
    refusals = {"no chat template": None, "no tools": TEMPLATE, "unsafe": "{{ messages.append(1) }}", "failed": "{% if"}
    for message, template in refusals.items():
        with pytest.raises(ValueError, match=message):
            encoded("tool", chat_template=template)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    assert encoded("system", chat_template="w7") == [1, 2, 9, 8, 4]


def test_a_growing_text_is_printed_in_whole_characters(capsys):
    seen = []

    def texts():
        for end in range(1, 6):
            yield "a€b".encode()[:end].decode(errors="replace")
            seen.append(capsys.readouterr().out)

    decoder.text.print_growing(texts())
    assert seen == ["a", "", "", "€", "b"] and capsys.readouterr().out == "\n"


@pytest.mark.slow
def test_the_package_answers_chats_as_a_command(tmp_path):
    reference, torch = saved_model(tmp_path, {**TINY, "num_hidden_layers": 1}, "qwen2"), pytest.importorskip("torch")
    tokenizer = save_tokenizer(tmp_path, chat_template=TEMPLATE)
    options = ["--system", "w7", "--model", str(tmp_path), "--tokens", "2", "--dtype", "f16"]
    command = [sys.executable, "-m", "examples.decoder", "w9", "w8", *options]
    lines = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.splitlines()
    prompts = torch.tensor([[2, 7, 3, 9, 4], [2, 7, 3, 8, 4]])
    wanted = reference.generate(prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=2, do_sample=False)
    assert lines[-2:] == tokenizer.decode_batch(wanted[:, 5:].tolist())


def test_the_command_continues_a_text_as_transformers_does(tmp_path, capsys):
    reference = saved_model(tmp_path, {**TINY, "num_hidden_layers": 1, "tie_word_embeddings": True})
    torch, tokenizer = pytest.importorskip("torch"), save_tokenizer(tmp_path)
    qwen3.main(["w4 w9 w2", "--model", str(tmp_path), "--tokens", "2", "--dtype", "f16"])
    (wanted,) = reference.generate(torch.tensor([[4, 9, 2]]), max_new_tokens=2, do_sample=False).tolist()
    assert capsys.readouterr().out.splitlines()[-1] == tokenizer.decode(wanted)

    (tmp_path / "generation_config.json").write_text(f'{{"eos_token_id": [{wanted[3]}]}}')
    qwen3.main(["w4 w9 w2", "--model", str(tmp_path), "--tokens", "9", "--dtype", "f16"])
    assert capsys.readouterr().out.splitlines()[-1] == "w4 w9 w2"


def test_the_forward_pass_takes_an_attention_of_ones_own(tmp_path):
    reference, torch = saved_model(tmp_path, {**TINY, "num_hidden_layers": 1}), pytest.importorskip("torch")
    model, text = qwen3.Qwen3.load(tmp_path, torch_device="cpu", dtype="f16"), torch.tensor([[4, 9, 2]])
    tables = map(model.array, decoder.rope.rope_tables(model.config.rope, model.head_size, 3))

    def attend(layer, *qkv):
        by_head = (tensor.transpose(1, 2) for tensor in qkv)
        return torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True).transpose(
            1, 2
        )

    logits, wanted = torch.empty(3, 50), reference(text).logits[0]
    model.logits(model.hidden_states(text.int(), torch.arange(3)[None].int(), [*tables], attend), logits)
    assert (logits - wanted).norm() < 4e-3 * wanted.norm()


def test_a_name_is_fetched_from_the_hub_and_a_folder_is_not(tmp_path, monkeypatch):
    saved_model(tmp_path, {**TINY, "num_hidden_layers": 1})
    asked = []
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: asked.append(name) or str(tmp_path))
    by_name, by_folder = (qwen3.Qwen3.load(name).generate([[4, 9]], 1) for name in ("maker/tiny", tmp_path))
    assert asked == ["maker/tiny"] and by_name == by_folder


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "dtype", "lengths"),
    [
        ("qwen3", "f16", (150, 1, 30)),
        ("qwen3", "bf16", (9, 1, 30, 2, 7)),
        ("llama", "bf16", (30,)),
        ("llama with biases", "f16", (9, 1, 30, 2, 7)),
        ("qwen2", "f16", (700, 3)),
    ],
)
def test_logits_on_the_gpu_under_a_graph(tmp_path, family, dtype, lengths):
    reference, random = saved_model(tmp_path, LARGER, family), np.random.default_rng(0)
    tolerance = {"f16": 4e-3, "bf16": 3e-2}[dtype]
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("this torch has no CUDA")
    prompts = [random.integers(32003, size=length).tolist() for length in lengths]
    model = qwen3.Qwen3.load(tmp_path, torch_device="cuda", dtype=dtype)
    texts = qwen3.Generation(model, prompts, 40)
    check_logits(texts, reference, prompts, tolerance)
    step = texts.step_and_capture()
    for _ in range(38):
        step()
    check_logits(texts, reference, prompts, tolerance)
    new = texts.new_tokens()
    stop = new[0][5]
    assert model.generate(prompts, 40, stop=[stop]) == [row[: row.index(stop)] if stop in row else row for row in new]


def picked(logits, temperature, run, ctas=1):
    text, lengths, positions = (
        np.zeros(shape, np.int32) for shape in ((len(logits), 2), len(logits), (len(logits), 1))
    )
    run(qwen3.pick_token, aligned(logits, np.float32), text, lengths, positions, temperature, 7, ctas)
    assert (lengths == 1).all() and not positions.any()
    return text[:, 0]


@pytest.mark.parametrize("ctas", [1, 4])
def test_the_first_of_the_likeliest_tokens_is_picked(run, ctas):
    logits = np.full((2, 8195), -5.0)
    logits[0, 8194] = logits[1, [4000, 37, 8193]] = -1
    assert picked(logits, None, run, ctas).tolist() == [8194, 37]


def test_tokens_are_drawn_by_their_probability(run_llvm):
    draws, chances = 40_000 if run_llvm.device == "gpu" else 24, np.array([0.75, 0.25, 1e-30])
    counts = np.bincount(picked(np.tile(2 * np.log(chances), (draws, 1)), 2.0, run_llvm), minlength=3)
    assert counts[1] and (abs(counts - draws * chances) <= 3.5 * np.sqrt(draws * chances * (1 - chances))).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "qwen2_moe"}, "model_type = 'llama' or 'qwen2' or .*, but the checkpoint has 'qwen2_moe'"),
        ({"model_type": "qwen3_moe"}, "number of experts must be a positive whole number"),
        ({"model_type": "mixtral", "sliding_window": 4096}, "sliding_window"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "factor must be a positive number"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"head_dim": 256}, "head_dim"),
        ({"num_key_value_heads": 3}, "must divide its 2 heads"),
        ({"hidden_size": None}, "hidden_size"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({}, "no model.layers.0.input_layernorm.weight"),
    ],
)
def test_another_kind_of_checkpoint_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        qwen3.Qwen3({**TINY, "model_type": "qwen3", "rope_theta": 1e6, "rms_norm_eps": 1e-6, **change}, {})


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_the_command_names_a_damaged_or_missing_file(tmp_path, capsys, name):
    def complaint(folder):
        with pytest.raises(SystemExit):
            qwen3.main(["w4", "--model", str(folder)])
        return capsys.readouterr().err

    saved_model(tmp_path, {**TINY, "num_hidden_layers": 1})
    save_tokenizer(tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-20])
    assert f"{name} cannot be read" in complaint(tmp_path)
    (tmp_path / name).unlink()
    assert f"has no file {name}" in complaint(tmp_path) and "no folder" in complaint(tmp_path / name)


@pytest.mark.parametrize("seed", [-1, 2**32])
def test_a_seed_out_of_range_is_refused(tmp_path, seed):
    saved_model(tmp_path, {**TINY, "num_hidden_layers": 1}, "qwen2")
    with pytest.raises(ValueError, match="the seed must be from 0 to 4294967295"):
        decoder.Decoder.load(tmp_path).generate([[1]], 1, seed=seed)


def test_weights_may_be_torch_tensors_and_their_shapes_are_checked(tmp_path):
    reference = saved_model(tmp_path, {**TINY, "num_hidden_layers": 1}, "qwen2")
    config, weights = reference.config.to_dict(), reference.state_dict()
    given, loaded = decoder.Decoder(config, weights, "cpu"), decoder.Decoder.load(tmp_path, torch_device="cpu")
    assert given.layers[0].qkv.equal(loaded.layers[0].qkv) and given.embedding.equal(loaded.embedding)
    with pytest.raises(ValueError, match=r"up_proj.weight is \(96, 64\), but the configuration makes it \(80, 64\)"):
        decoder.Decoder({**config, "intermediate_size": 80}, weights, "cpu")
