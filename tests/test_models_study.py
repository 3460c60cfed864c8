"""Surveys, plans and their files, on a tiny model."""

import itertools
import pickle
import resource
import tracemalloc
from pathlib import Path

import gguf
import numpy as np
import pytest
import tiny_llama
from hypothesis import given
from hypothesis import strategies as st

import toolkit as tk
from benchmarks.install import llama_program
from benchmarks.peers import llama_cpp
from toolkit.models import solver

UNSEEN = (Path(__file__).parents[1] / "data/LICENSE-APACHE-2.0.txt").read_text()[400:2900]
FORMATS = ["q4_0", "q4_k", "q8_0"]


@pytest.fixture(scope="module", params=tiny_llama.VARIANTS)
def model(request, tmp_path_factory):
    changes = tiny_llama.VARIANTS[request.param]
    return tk.models.open(tiny_llama.write(tmp_path_factory.mktemp("tiny"), **changes))


@pytest.fixture(scope="module")
def survey(model):
    return model.survey(formats=[*FORMATS, "float16"], tokens=4096, context=64)


@pytest.fixture(scope="module")
def saved(survey, tmp_path_factory):
    budget = survey.front()["bytes"].iloc[0] * 1.2
    plan, path = survey.plan(max_bytes=budget), tmp_path_factory.mktemp("out") / "tiny.gguf"
    plan.save(path)
    return plan, path, budget


def only(pattern, format):
    return {"*": "float16", pattern: format}


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits.astype(float), axis=-1, keepdims=True)


def test_the_table_has_each_format_that_fits(survey):
    table = survey.table.set_index(["tensor", "format"])
    assert list(table.loc["blk.0.attn_k.weight"].index) == ["q4_0", "q8_0", "float16"]
    down = table.loc["blk.1.ffn_down.weight"]
    assert down["bytes"].tolist() == [64 * 8 * 18, 64 * 144, 64 * 8 * 34, 64 * 256 * 2]
    assert down["damage"]["q4_0"] > 50 * down["damage"]["q8_0"] > down["damage"]["float16"] == 0
    assert (down[["token_seconds", "prompt_seconds"]] > 0).all(axis=None)


@pytest.mark.parametrize(
    "name", ["token_embd.weight", "blk.1.attn_k.weight", "blk.1.ffn_down.weight"]
)
def test_damage_predicts_the_divergence_from_one_tensor(survey, name):
    plan = survey.plan(rules=only(name, "q4_0"))
    assert 0.5 < plan.evaluate(UNSEEN, context=64).kl_divergence / plan.damage < 2


def test_the_file_has_the_planned_size_and_formats_for_gguf_s_own_reader(saved):
    plan, path, budget = saved
    assert 0.97 * budget < path.stat().st_size == plan.bytes <= budget
    reader = gguf.GGUFReader(path)
    types = {tensor.name: tensor.tensor_type.name.lower() for tensor in reader.tensors}
    assert {name: kind for name, kind in types.items() if kind != "f32"} == plan.formats
    assert len(reader.fields["tokenizer.ggml.tokens"].contents()) == 272


def test_evaluate_scores_the_second_half_of_each_run(model, saved):
    plan, path, _ = saved
    tokens = model.tokens(UNSEEN[:200])
    rows = tokens[: len(tokens) // 64 * 64].reshape(-1, 64)
    ours, original = (
        np.concatenate([log_softmax(each.logits(row))[32:-1] for row in rows])
        for each in (tk.models.open(path), model)
    )
    following = np.arange(len(ours)), rows[:, 33:].ravel()
    want = (
        np.exp(-ours[following].mean()),
        np.exp(-original[following].mean()),
        (np.exp(original) * (original - ours)).sum(1).mean(),
        (ours.argmax(1) == original.argmax(1)).mean(),
        len(ours),
    )
    assert plan.evaluate(UNSEEN[:200], context=64) == pytest.approx(want, rel=1e-3)


@pytest.mark.skipif(not llama_program("llama-perplexity"), reason="llama.cpp is not installed")
def test_llama_cpp_runs_the_file_and_agrees(survey, saved, tmp_path):
    (plan, path, _), text = saved, tmp_path / "text.txt"
    text.write_text(UNSEEN)
    survey.plan().save(tmp_path / "original.gguf")
    llama_cpp.record_logits(tmp_path / "original.gguf", text, tmp_path / "logits", 1)
    theirs = llama_cpp.judge(path, text, tmp_path / "logits", threads=1, runs=2)
    ours = plan.evaluate(UNSEEN[:1500])
    assert ours.tokens == 2 * 255
    assert ours.top_token_agreement == pytest.approx(theirs["top_token_agreement"], abs=0.04)
    assert ours.perplexity == pytest.approx(theirs["perplexity"], rel=0.01)
    assert ours.kl_divergence == pytest.approx(theirs["kl_divergence"], rel=0.15)


def test_calibration_beats_rounding_in_the_same_formats(model, survey, tmp_path):
    survey.plan().save(tmp_path / "original.gguf")
    file = tk.load(tmp_path / "original.gguf")
    rounded = {name: tk.quantize(w, "q4_0") if w.ndim == 2 else w for name, w in file.items()}
    tk.save(tmp_path / "rounded.gguf", rounded, metadata=file.metadata)
    plain = tk.models.open(tmp_path / "rounded.gguf").evaluate(UNSEEN, original=model, context=64)
    ours = survey.plan(rules={"*": "q4_0"}).evaluate(UNSEEN, context=64)
    assert ours.kl_divergence < 0.8 * plain.kl_divergence


def test_later_matrices_are_calibrated_on_the_output_of_earlier_ones(survey, tmp_path):
    results = []
    for format in ("q4_0", "q8_0"):
        survey.plan(rules={"*": "q4_0", "blk.0.ffn_up.weight": format}).save(tmp_path / "a.gguf")
        results.append({name: w.tobytes() for name, w in tk.load(tmp_path / "a.gguf").items()})
    same = {name for name in results[0] if results[0][name] == results[1][name]}
    assert "blk.0.ffn_gate.weight" in same and "blk.0.ffn_down.weight" not in same


def test_a_quantized_gguf_can_be_studied_again_but_not_overwritten(saved):
    path, before = saved[1], saved[1].read_bytes()
    survey = tk.models.open(path).survey(UNSEEN[:60], formats=FORMATS, timed=False)
    assert survey.plan().evaluate(UNSEEN[:300]).kl_divergence == pytest.approx(0, abs=1e-6)
    plan = survey.plan(rules={"*": "q4_0"})
    assert 0 < plan.evaluate(UNSEEN[:300]).kl_divergence < 0.3
    with pytest.raises(ValueError, match="original model"):
        plan.save(path)
    assert path.read_bytes() == before
    with pytest.raises(ValueError, match="timed=True"):
        survey.plan(max_token_seconds=1)


def test_a_plan_keeps_its_own_weights_when_its_file_is_replaced(survey, tmp_path):
    small, large = (survey.plan(rules={"*": format}) for format in ("q4_0", "q8_0"))
    small.save(tmp_path / "a.gguf")
    want = (tmp_path / "a.gguf").read_bytes()
    large.save(tmp_path / "a.gguf")
    small.save(tmp_path / "b.gguf")
    assert (tmp_path / "b.gguf").read_bytes() == want


@pytest.mark.parametrize("cost", ["bytes", "token_seconds", "prompt_seconds"])
def test_each_point_of_the_front_is_a_plan(survey, cost):
    front = survey.front(cost)
    assert front[cost].is_monotonic_increasing and (front["damage"].diff()[1:] < 0).all()
    for i in np.linspace(0, len(front) - 1, 5).astype(int):
        plan = survey.plan(**{f"max_{cost}": front[cost][i]})
        assert getattr(plan, cost) <= front[cost][i] * (1 + 1e-12)
        assert plan.damage <= front["damage"][i] * 1.002


def test_an_impossible_budget_says_the_smallest_possible(survey):
    least = survey.plan(rules={"*": "q4_0"}).bytes
    assert survey.plan(max_bytes=least).bytes == least
    with pytest.raises(ValueError, match=f"smallest possible .* {least:,} bytes"):
        survey.plan(max_bytes=least - 1)


def test_budgets_that_conflict_say_what_is_possible(survey, monkeypatch):
    times = 1 / survey.table["bits"]
    monkeypatch.setattr(survey, "table", survey.table.assign(token_seconds=times))
    smallest = survey.plan(rules={"*": "q4_0"})
    with pytest.raises(ValueError, match=f"max_token_seconds is {smallest.token_seconds:.3}"):
        survey.plan(max_bytes=smallest.bytes, max_token_seconds=2)
    plan = survey.plan(max_bytes=smallest.bytes * 1.5, max_token_seconds=2.3)
    assert plan.bytes <= smallest.bytes * 1.5 and plan.token_seconds <= 2.3


def test_a_tied_embedding_is_never_nvfp4(tmp_path):
    with pytest.raises(ValueError, match="token_embd.weight .* add one of"):
        tk.models.open(tiny_llama.write(tmp_path)).survey(formats="nvfp4")


def deep_survey(folder, depth):
    model = tk.models.open(tiny_llama.write(folder, num_hidden_layers=depth))
    return model.survey(UNSEEN, formats=["q4_0", "q8_0"], tokens=128, context=64, timed=False)


def test_saving_takes_no_more_memory_for_a_deeper_model(tmp_path):
    peaks = []
    for depth in (2, 2, 11):  # the first compiles
        plan = deep_survey(tmp_path / str(len(peaks)), depth).plan()
        tracemalloc.start()
        plan.save(tmp_path / "out.gguf")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < plan.bytes / 2


def test_a_vast_text_is_sampled_from_all_over_before_it_is_tokenized(tmp_path, monkeypatch):
    model, lengths = tk.models.open(tiny_llama.write(tmp_path)), []
    encode = model._llama.encode
    monkeypatch.setattr(
        model._llama, "encode", lambda s: lengths.append(len(s)) or encode(s[::997])
    )
    survey = model.survey(
        "a" * 10**7 + "b" * 10**7, formats="q8_0", tokens=64, context=16, timed=False
    )
    assert lengths[0] < 2e6 and survey._calibration.tokens[[0, -1], 5].tolist() == [98, 99]


def test_ctrl_c_or_a_full_disk_leave_a_study_that_can_go_on(tmp_path, monkeypatch):
    survey, path = deep_survey(tmp_path / "model", 2), tmp_path / "out.gguf"
    survey.plan().save(path)
    want, plan, block = path.read_bytes(), survey.plan(), survey._llama.block

    def interrupted(layer, *rest):
        if layer == 1:
            raise KeyboardInterrupt
        return block(layer, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(survey._llama, "block", interrupted)
        plan.save(path)
    limits, model = resource.getrlimit(resource.RLIMIT_FSIZE), tk.models.open(tmp_path / "model")
    resource.setrlimit(resource.RLIMIT_FSIZE, (9999, limits[1]))
    try:
        with pytest.raises(tk.ToolkitError, match="cannot write"):
            plan.save(path)
        with pytest.raises(tk.ToolkitError, match="Set TMPDIR"):
            model.survey(tokens=128, context=64)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == want and len(list(tmp_path.iterdir())) == 2
    plan.save(path)
    assert path.read_bytes() == want


def test_a_survey_and_its_plans_can_be_pickled(tmp_path):
    survey = deep_survey(tmp_path, 1)
    want = (plan := survey.plan()).evaluate(UNSEEN[:99])
    survey, plan = pickle.loads(pickle.dumps((survey, plan)))
    assert plan.evaluate(UNSEEN[:99]) == want and survey.plan().formats == plan.formats


def test_no_part_of_a_split_model_is_overwritten(tmp_path):
    deep_survey(tmp_path, 1).plan().save(tmp_path / "whole.gguf")
    whole, paths = tk.load(tmp_path / "whole.gguf"), []
    split = {"split.count": np.uint16(2), "split.tensors.count": np.int32(len(whole))}
    for i in range(2):
        paths.append(tmp_path / f"m-0000{i + 1}-of-00002.gguf")
        tensors = {name: whole[name] for name in list(whole)[i::2]}
        tk.save(paths[i], tensors, metadata=whole.metadata | split)
    survey = tk.models.open(paths[0]).survey(formats="q8_0", tokens=32, timed=False)
    with pytest.raises(ValueError, match="original model"):
        survey.plan().save(paths[1])


def test_a_rule_matches_whole_names(tmp_path):
    survey = deep_survey(tmp_path, 11)
    formats = survey.plan(rules={"blk.1.attn_v.weight": "Q4_0"}).formats
    assert [name for name in formats if formats[name] != "q8_0"] == ["blk.1.attn_v.weight"]
    formats = survey.plan(rules={"blk.1.*": "q4_0", "*ffn*": ["q4_k", "q8_0"]}).formats
    assert sum(format == "q4_0" for format in formats.values()) == 4


@pytest.mark.parametrize(
    "options, message",
    [
        ({"rules": {"blk.1.atn_v.weight": "q8_0"}}, "closest names are .'blk.1.attn_v.weight"),
        ({"rules": {"attn_v": "q8_0"}}, "no tensor 'attn_v'"),
        ({"rules": {"*attn_v*": "q4_k"}}, "rows of 64, the survey has q4_0, q8_0"),
        ({"rules": {"*": "q44"}}, "q44"),
        ({"rules": ["q8_0"]}, "rules map"),
        ({"max_bytes": "90MB"}, "max_bytes is a number"),
        ({"max_bytes": float("nan")}, "max_bytes is a number"),
        ({"max_prompt_seconds": 0}, "smallest possible"),
    ],
)
def test_bad_plans(survey, options, message):
    with pytest.raises(tk.ToolkitError, match=message):
        survey.plan(**options)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"text": "notes.txt"}, "pass a Path"),
        ({"text": Path("missing.txt")}, "missing.txt"),
        ({"text": "a\udc80"}, "Unicode at character 1"),
        ({"text": b"bytes"}, "a string or a Path"),
        ({"formats": ["q4_k"]}, "rows of 64.*q4_0"),
        ({"formats": ["nf4"]}, "cannot write nf4"),
        ({"formats": []}, "empty"),
        ({"tokens": 0}, "tokens is a whole number"),
        ({"context": 1.5}, "context is a whole number"),
    ],
)
def test_bad_surveys(model, options, message):
    with pytest.raises(tk.ToolkitError, match=message):
        model.survey(**options)


OPTION = st.tuples(st.integers(0, 40), st.integers(1, 30), st.integers(1, 30))


@given(st.lists(st.lists(OPTION, min_size=1, max_size=4), min_size=1, max_size=5), st.floats(0, 1))
def test_the_solver_and_the_front_agree_with_brute_force(options, share):
    groups = np.repeat(np.arange(len(options)), list(map(len, options)))
    damage, *costs = np.array(sum(options, [])).T
    totals = np.array([np.sum(choice, 0) for choice in itertools.product(*options)])
    limits = np.quantile(totals[:, 1:], share, axis=0)
    allowed = totals[(totals[:, 1:] <= limits).all(1), 0]
    rows = solver.best(groups, damage * 1e-9, np.array(costs), limits)
    assert (None if rows is None else damage[rows].sum()) == min(allowed, default=None)

    points = {(cost, total) for total, cost, _ in totals.tolist()}
    unbeaten = [p for p in points if sum(q[0] <= p[0] and q[1] <= p[1] for q in points) == 1]
    rows = solver.front(groups, damage.astype(float), costs[0])
    assert list(zip(costs[0][rows].sum(1), damage[rows].sum(1), strict=True)) == sorted(unbeaten)
