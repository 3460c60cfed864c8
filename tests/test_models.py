"""Opening models, and running them."""

import json
import re
import sys

import numpy as np
import pytest
import tiny_llama
import tokenizers
from safetensors.numpy import load_file, save_file
from tiny_llama import TEXT, VARIANTS

import toolkit as tk
from golden import cases
from toolkit.models import checkpoint, layers


@pytest.fixture
def folder(tmp_path):
    return tiny_llama.write(tmp_path / "tiny")


def edit(path, change):
    settings = json.loads(path.read_text())
    change(settings)
    path.write_text(json.dumps(settings))


def as_gguf(folder, **metadata):
    file = checkpoint.as_gguf(tk.load(folder), folder, "tiny")
    tk.save(folder / "tiny.gguf", file, metadata=file.metadata | metadata)
    return folder / "tiny.gguf"


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("source", [str, lambda folder: folder / "model.safetensors", as_gguf])
def test_tokens_logits_and_inputs_agree_with_transformers(tmp_path, variant, source):
    model = tk.models.open(source(tiny_llama.write(tmp_path, **VARIANTS[variant])))
    want, name = cases("transformers")[variant], "blk.1.ffn_down.weight"
    kept = want.meta["positions"]
    assert model.tokens(TEXT * 3).tolist() == want["tokens"].tolist()
    np.testing.assert_allclose(model.logits(TEXT * 3)[kept], want["logits"], atol=1e-4)
    inputs = model.inputs(want["tokens"], "*.1.ffn_d*")
    assert list(inputs) == [name]
    np.testing.assert_allclose(inputs[name][kept], want["down_input"], atol=1e-4)


def plain_logits(config, weights, ids):
    """The architecture in float64, a head at a time, in the checkpoint's own layout."""
    w = {
        n.removeprefix("model.").removesuffix(".weight"): a.astype(float)
        for n, a in weights.items()
    }
    heads, size, x = config["num_attention_heads"], config["head_dim"], w["embed_tokens"][ids]
    angles = np.outer(range(len(ids)), config["rope_theta"] ** -(np.arange(0, size, 2) / size))

    def norm(x, name):
        return x / np.sqrt((x**2).mean(1, keepdims=True) + config["rms_norm_eps"]) * w[name]

    def turned(x):
        z = (x[:, : size // 2] + 1j * x[:, size // 2 :]) * np.exp(1j * angles)
        return np.hstack([z.real, z.imag])

    for at in (f"layers.{i}." for i in range(config["num_hidden_layers"])):
        y, mixed = norm(x, at + "input_layernorm"), []
        q, k, v = (y @ w[f"{at}self_attn.{n}_proj"].T for n in "qkv")
        q, k, v = (np.hsplit(each, each.shape[1] // size) for each in (q, k, v))
        for head in range(heads):
            shared = head * len(k) // heads
            p = np.tril(np.exp(turned(q[head]) @ turned(k[shared]).T / size**0.5))
            mixed.append(p / p.sum(1, keepdims=True) @ v[shared])
        x = x + np.hstack(mixed) @ w[at + "self_attn.o_proj"].T
        y = norm(x, at + "post_attention_layernorm")
        gate, up = (y @ w[f"{at}mlp.{n}_proj"].T for n in ("gate", "up"))
        x = x + gate / (1 + np.exp(-gate)) * up @ w[at + "mlp.down_proj"].T
    return norm(x, "norm") @ w["embed_tokens"].T


@pytest.mark.parametrize("heads, shared, size", [(3, 3, 24), (5, 1, 6)])
def test_other_heads_and_rows_that_no_block_divides(tmp_path, heads, shared, size):
    changes = {"num_attention_heads": heads, "num_key_value_heads": shared, "head_dim": size}
    config = tiny_llama.CONFIG | changes | {"hidden_size": 72}
    model, ids = tk.models.open(tiny_llama.write(tmp_path, **config)), np.arange(150)
    want = plain_logits(config, tiny_llama.weights(config), ids)
    np.testing.assert_allclose(model.logits(ids), want, atol=1e-4)
    survey = model.survey(formats=["q8_0", "float16"], tokens=64, context=32, timed=False)
    plan = survey.plan(max_bytes=survey.front()["bytes"][0])
    assert all((format == "q8_0") == ("down" in name) for name, format in plan.formats.items())
    assert 0 < plan.evaluate(TEXT).kl_divergence < 1e-3


def test_a_tied_embedding_may_be_stored_under_the_name_of_the_head(folder):
    tensors, want = load_file(folder / "model.safetensors"), cases("transformers")["tied"]
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, folder / "model.safetensors")
    got = tk.models.open(folder).logits(want["tokens"][:3])
    np.testing.assert_allclose(got, want["logits"][:3], atol=1e-4)


@pytest.mark.parametrize("template, start", [("EA", [0]), ("AE", []), ("EEA", None)])
def test_the_tokenizer_itself_says_which_token_starts_a_text(folder, template, start):
    pieces = {
        "E": {"SpecialToken": {"id": "<|end|>", "type_id": 0}},
        "A": {"Sequence": {"id": "A", "type_id": 0}},
        "B": {"Sequence": {"id": "B", "type_id": 1}},
    }
    processor = {
        "type": "TemplateProcessing",
        "single": [pieces[each] for each in template],
        "pair": [pieces["A"], pieces["B"]],
        "special_tokens": {"<|end|>": {"id": "<|end|>", "ids": [0], "tokens": ["<|end|>"]}},
    }
    edit(folder / "tokenizer.json", lambda saved: saved.update(post_processor=processor))
    if start is None:
        with pytest.raises(NotImplementedError, match="starts texts with 2 tokens"):
            tk.models.open(folder).tokens("a")
        return
    assert tk.models.open(folder).tokens("a").tolist() == [*start, ord("a") + 1]
    (folder / "tokenizer_config.json").unlink()
    edit(folder / "config.json", lambda config: config.update(eos_token_id=7))
    model = tk.models.open(as_gguf(folder))
    assert model.tokens("a").tolist() == [*start, ord("a") + 1]
    assert model.file.metadata["tokenizer.ggml.eos_token_id"] == 7


def test_a_sharded_checkpoint_runs(folder):
    tensors, shards = load_file(folder / "model.safetensors"), {}
    (folder / "model.safetensors").unlink()
    for part in range(2):
        names = list(tensors)[part::2]
        save_file({name: tensors[name] for name in names}, folder / f"part{part}.safetensors")
        shards |= dict.fromkeys(names, f"part{part}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    want = cases("transformers")["tied"]
    got = tk.models.open(folder).logits(want["tokens"][:3])
    np.testing.assert_allclose(got, want["logits"][:3], atol=1e-4)


def test_the_backward_pass_agrees_with_finite_differences(folder):
    llama, rng = tk.models.open(folder)._llama, np.random.default_rng(0)
    x, dy, direction = rng.standard_normal((3, 2, 140, 64), np.float32)
    ends = [llama.block(1, x + step * direction, llama.project) for step in (0.01, -0.01)]
    slope = layers.dots((ends[0] - ends[1]) / 0.02, dy).sum((1, 2))
    gradient = llama.backward(1, x, dy, lambda site: None, "highest")
    np.testing.assert_allclose(layers.dots(gradient, direction).sum((1, 2)), slope, rtol=5e-3)


LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@pytest.mark.parametrize("name", ["smollm", "llama-bpe"])
def test_other_splitters_are_named_for_llama_cpp_and_give_the_same_tokens(folder, name):
    def change(saved):
        split = {"pattern": {"Regex": LLAMA3_WORDS}, "behavior": "Isolated", "invert": False}
        steps = {
            "smollm": [{"type": "Digits", "individual_digits": True}, saved["pre_tokenizer"]],
            "llama-bpe": [
                {"type": "Split", **split},
                saved["pre_tokenizer"] | {"use_regex": False},
            ],
        }
        saved["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps[name]}
        saved["model"]["ignore_merges"] = name == "llama-bpe"

    edit(folder / "tokenizer.json", change)
    original = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    original = original.compile() if hasattr(original, "compile") else original
    model, text = tk.models.open(as_gguf(folder)), TEXT + "<|end|> 12 1212"
    assert model.file.metadata["tokenizer.ggml.pre"] == name
    assert model.tokens(text).tolist() == list(original.encode(text).ids)


def test_text_files_read_alike_however_they_were_saved(folder):
    model, path = tk.models.open(folder), folder / "text.txt"
    path.write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    assert model.tokens(path).tolist() == model.tokens(TEXT).tolist()
    path.write_bytes(TEXT.encode("utf-16"))
    with pytest.raises(tk.ToolkitError, match="text.txt as UTF-8"):
        model.tokens(path)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "rope scaling 'yarn'"),
        ({"rope_parameters": {"rope_type": "linear"}}, "rope scaling 'linear'"),
        ({"model_type": "gemma"}, "architecture 'gemma'"),
        ({"architectures": ["MiniCPMForCausalLM"]}, "model class 'MiniCPMForCausalLM'"),
        ({"is_causal": False}, "is_causal False"),
        ({"num_key_value_heads": 3}, "equal groups"),
        ({"hidden_act": "gelu"}, "activation 'gelu'"),
        ({"num_hidden_layers": 3}, "blk.2.attn_norm.weight .* is missing"),
        ({"num_hidden_layers": 1}, "tensors such as blk.1"),
        ({"num_attention_heads": 0}, "settings"),
        ({"num_key_value_heads": 4}, "blk.0.attn_k.weight of shape"),
        ({"tie_word_embeddings": False}, "no lm_head"),
    ],
)
def test_other_variants_are_refused_by_name_and_still_listed(folder, change, message):
    edit(folder / "config.json", lambda config: config.update(change))
    model = tk.models.open(folder)
    assert len(model.tensors) == 20
    with pytest.raises(tk.ToolkitError, match=message):
        model.logits(TEXT)


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda saved: saved["model"].update(byte_fallback=True), "SentencePiece"),
        (lambda saved: saved["model"].update(type="Unigram"), "Unigram"),
        (lambda saved: saved["model"].update(end_of_word_suffix="</w>"), "end_of_word_suffix"),
        (lambda saved: saved.update(normalizer={"type": "Lowercase"}), "Lowercase"),
    ],
)
def test_other_tokenizers_are_refused_by_name(folder, change, message):
    edit(folder / "tokenizer.json", change)
    with pytest.raises(NotImplementedError, match=message):
        tk.models.open(folder).tokens(TEXT)


@pytest.mark.parametrize(
    "key, value",
    [
        ("llama.rope.scaling.type", "yarn"),
        ("llama.attention.causal", False),
        ("general.architecture", "qwen2"),
        ("tokenizer.ggml.pre", "falcon"),
        ("tokenizer.ggml.model", "bert"),
    ],
)
def test_other_variants_in_a_gguf_are_refused_by_name(folder, key, value):
    with pytest.raises(NotImplementedError, match=str(value)):
        tk.models.open(as_gguf(folder, **{key: value})).logits(TEXT)


@pytest.mark.parametrize(
    "given, message",
    [("", "got 0"), ([1] * 513, "1 to 512"), ([-1], "got -1"), ([272], "0 to 271"), ([0.5], "ids")],
)
def test_bad_tokens(folder, given, message):
    with pytest.raises(tk.ToolkitError, match=message):
        tk.models.open(folder).logits(given)


def test_any_checkpoint_is_listed_with_what_was_skipped(tmp_path):
    rng = np.random.default_rng(0)
    stored = rng.standard_normal((256, 96), np.float32) * np.geomspace(1, 99, 96, dtype="f4")
    tensors = {
        "h.0.mlp.c_fc.weight": stored,
        "wte.weight": np.zeros((5, 96), "f4"),
        "conv.weight": rng.standard_normal((4, 32, 3, 3), np.float32),
        "h.0.attn.bias": np.tril(np.ones((1, 1, 32, 32), "f4")),
        "h.0.attn.masked_bias": np.array(-1e4, "f4"),
        "position_ids": np.arange(64)[None],
        "ln.weight": np.ones(96, "f4"),
        "empty": np.ones((0, 32), "f4"),
    }
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    model = tk.models.open(tmp_path)
    table, errors = model.tensors.loc[list(tensors)], model.weight_errors(["q8_0", "q4_k"])
    assert table["bytes"].tolist() == [each.nbytes for each in tensors.values()]
    assert table["row_length"].tolist()[:3] == [256, 96, 288]
    assert ["q4_k" in formats for formats in table["formats"][:3]] == [True, False, False]
    for reason, word in zip(
        table["skipped"][3:], ["mask", "scalar", "int64", "vector", "empty"], strict=True
    ):
        assert word in reason
    blocks = stored.T.reshape(-1, 32)
    step = abs(blocks).max(1, keepdims=True) / 127
    want = np.linalg.norm(np.rint(blocks / step) * step - blocks) / np.linalg.norm(blocks)
    assert errors.loc["h.0.mlp.c_fc.weight", "q8_0"] == pytest.approx(want, rel=0.01)
    assert errors.loc["wte.weight", "q8_0"] == 0 and np.isnan(errors.loc["wte.weight", "q4_k"])
    assert sorted(errors.index) == sorted(list(tensors)[:3])
    sampled = model.weight_errors("q8_0", rows=24).loc["h.0.mlp.c_fc.weight", "q8_0"]
    assert sampled == pytest.approx(want, rel=0.1)


def test_a_nan_weight_is_named(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][3, 5] = np.nan
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ValueError, match=r"up_proj.weight.*\[3, 5\]"):
        tk.models.open(folder).weight_errors("q8_0")
    with pytest.raises(ValueError, match="blk.1.ffn_up.weight holds NaN"):
        tk.models.open(folder).survey(TEXT, formats="q8_0")


@pytest.mark.parametrize("name", ["missing.gguf", "a/model.safetensors", "./missing", "a/b/c"])
def test_a_mistyped_path_is_not_sent_to_the_hub(name, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_: pytest.fail("it was sent"))
    with pytest.raises(FileNotFoundError, match=re.escape(name.removeprefix("./"))):
        tk.models.open(name)


def test_a_hub_name_fetches_its_files(folder, monkeypatch):
    from huggingface_hub.errors import EntryNotFoundError

    def download(name, file):
        if name != "someone/tiny" or not (folder / file).exists():
            raise EntryNotFoundError(file)
        return folder / file

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert tk.models.open("someone/tiny").logits([1, 2]).shape == (2, 272)
    with pytest.raises(FileNotFoundError, match="someone/other"):
        tk.models.open("someone/other")


def test_a_missing_library_says_how_to_install_it(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(ImportError, match=r"pip install '.\[models\]'"):
        tk.models.open(folder).tokens(TEXT)
