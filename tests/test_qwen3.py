"""examples/qwen3.py against `transformers`, on random weights."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from arrays import aligned

qwen3 = SimpleNamespace(**runpy.run_path(str(Path(__file__).parent.parent / "examples" / "qwen3.py")))

TINY = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 64}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.15}
LARGER = {"vocab_size": 32003, "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 4, "head_dim": 128}
LARGER |= {"num_attention_heads": 16, "num_key_value_heads": 8, "initializer_range": 0.03}


def saved_model(folder, config, **saving):
    """In f32, with weights that the checkpoint's bf16 holds exactly."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    model = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**config)).requires_grad_(False)
    for name, weight in model.named_parameters():
        if "norm" in name:  # they start as ones, which would hide a mix-up
            weight.uniform_(0.5, 1.5)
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


def test_logits_in_the_simulator(tmp_path):
    reference, prompts = saved_model(tmp_path, TINY, max_shard_size="60KB"), [list(range(5, 21)), [7, 3]]
    texts = qwen3.Generation(qwen3.Qwen3.load(tmp_path, torch_device="cpu", dtype="f16"), prompts, 2)
    check_logits(texts, reference, prompts, 4e-3)
    texts.step()
    check_logits(texts, reference, prompts, 4e-3)


def test_the_command_continues_a_text_as_transformers_does(tmp_path, capsys):
    reference = saved_model(tmp_path, {**TINY, "num_hidden_layers": 1, "tie_word_embeddings": True})
    torch, tokenizers = pytest.importorskip("torch"), pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(50)}, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    qwen3.main(["w4 w9 w2", "--model", str(tmp_path), "--tokens", "2", "--dtype", "f16"])
    (wanted,) = reference.generate(torch.tensor([[4, 9, 2]]), max_new_tokens=2, do_sample=False).tolist()
    assert capsys.readouterr().out.splitlines()[-1] == tokenizer.decode(wanted)

    (tmp_path / "generation_config.json").write_text(f'{{"eos_token_id": [{wanted[3]}]}}')
    qwen3.main(["w4 w9 w2", "--model", str(tmp_path), "--tokens", "9", "--dtype", "f16"])
    assert capsys.readouterr().out.splitlines()[-1] == "w4 w9 w2"


def test_a_name_is_fetched_from_the_hub_and_a_folder_is_not(tmp_path, monkeypatch):
    saved_model(tmp_path, {**TINY, "num_hidden_layers": 1})
    asked = []
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: asked.append(name) or str(tmp_path))
    by_name, by_folder = (qwen3.Qwen3.load(name).generate([[4, 9]], 1) for name in ("maker/tiny", tmp_path))
    assert asked == ["maker/tiny"] and by_name == by_folder


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [("f16", 4e-3), ("bf16", 3e-2)])
def test_logits_on_the_gpu_under_a_graph(tmp_path, dtype, tolerance):
    reference, random = saved_model(tmp_path, LARGER), np.random.default_rng(0)
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("this torch has no CUDA")
    prompts = [random.integers(32003, size=length).tolist() for length in (150, 1, 30)]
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


def picked(logits, temperature, run):
    text, lengths, positions = (
        np.zeros(shape, np.int32) for shape in ((len(logits), 2), len(logits), (len(logits), 1))
    )
    run(qwen3.pick_token, aligned(logits, np.float32), text, lengths, positions, temperature, 7)
    assert (lengths == 1).all() and not positions.any()
    return text[:, 0]


def test_the_first_of_the_likeliest_tokens_is_picked(run):
    logits = np.full((2, 8195), -5.0)
    logits[0, 8194] = logits[1, [4000, 37, 8193]] = -1
    assert picked(logits, None, run).tolist() == [8194, 37]


def test_tokens_are_drawn_by_their_probability(run_llvm):
    draws, chances = 40_000 if run_llvm.device == "gpu" else 24, np.array([0.75, 0.25, 1e-30])
    counts = np.bincount(picked(np.tile(2 * np.log(chances), (draws, 1)), 2.0, run_llvm), minlength=3)
    assert counts[1] and (abs(counts - draws * chances) <= 3.5 * np.sqrt(draws * chances * (1 - chances))).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "llama"}, "model_type"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "rope_type"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({}, "no model.layers.0.input_layernorm.weight"),
    ],
)
def test_another_kind_of_checkpoint_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        qwen3.Qwen3({**TINY, "model_type": "qwen3", "rope_theta": 1e6, "rms_norm_eps": 1e-6, **change}, {})
