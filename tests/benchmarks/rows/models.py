"""The model study beside `llama-quantize --imatrix`, at equal size and with the same text.

llama-perplexity judges both on kinds of text that calibration never saw. What llama.cpp makes is
kept in .peers/study/, under a hash of all that it depends on; our side is always made anew.
"""

import functools
import hashlib
import time
from pathlib import Path

from benchmarks.board import Case, Row, Variant, side
from benchmarks.install import PEERS
from benchmarks.peers import llama_cpp

ROOT = Path(__file__).parents[3]
MODEL, PRESETS, RUNS = "HuggingFaceTB/SmolLM2-135M-Instruct", ["Q4_0", "Q4_K_M"], 4
CALIBRATION = ROOT / "toolkit/models/calibration.txt"


@functools.cache
def texts():
    from pydoc_data.topics import topics

    licence = (ROOT / "data/LICENSE-APACHE-2.0.txt").read_text("utf-8")
    return {"licence": licence, "manual": (topics["import"] + topics["exceptions"])[:9500]}


@functools.cache
def folder():
    parts = MODEL, llama_cpp.run("llama-perplexity", "--version"), CALIBRATION.read_bytes(), texts()
    path = PEERS / "study" / hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
    path.mkdir(parents=True, exist_ok=True)
    for name, text in texts().items():
        (path / f"{name}.txt").write_text(text, "utf-8")
    return path


def kept(name, make):
    if not (path := folder() / name).exists():
        make(partial := path.with_name(f"partial-{name}"))
        partial.rename(path)
    return path


def original():
    def make(path):
        import toolkit as tk

        file = tk.models.open(MODEL)._llama.file
        tk.save(path, {n: t.astype("float32") for n, t in file.items()}, metadata=file.metadata)

    return kept("original.gguf", make)


def rival(preset, threads):
    matrix = kept(
        "imatrix.gguf", lambda path: llama_cpp.importance(original(), CALIBRATION, path, threads)
    )
    return kept(
        f"{preset}.gguf", lambda path: llama_cpp.quantize(original(), matrix, preset, path, threads)
    )


def divergence(model, name, threads):
    text = folder() / f"{name}.txt"
    logits = kept(
        f"{name}.logits", lambda path: llama_cpp.record_logits(original(), text, path, threads)
    )
    return llama_cpp.judge(model, text, logits, threads, RUNS)["kl_divergence"]


@functools.cache
def survey():
    import toolkit as tk

    model, start = tk.models.open(MODEL), time.perf_counter()
    return model.survey(), time.perf_counter() - start


@functools.cache
def planned(preset, threads):
    """Our file, and the seconds that it took from the start of the survey."""
    budget, path = rival(preset, threads).stat().st_size, folder() / f"ours-{preset}.gguf"
    (table, seconds), start = survey(), time.perf_counter()
    table.plan(max_bytes=budget).save(path)
    seconds += time.perf_counter() - start
    assert path.stat().st_size <= budget, "the file is over its budget"
    return path, seconds


def figure(label, value):
    return Variant(label, lambda: value, self_timed=True)


@side("toolkit")
def our_time(d):
    yield figure("ours", planned(d.preset, d.threads)[1])


@side("toolkit")
def ours(d):
    yield figure("ours", divergence(planned(d.preset, d.threads)[0], d.text, d.threads))


@side("toolkit")
def llama_quantize(d):
    def make(path):
        path.write_text(str(divergence(rival(d.preset, d.threads), d.text, d.threads)))

    yield figure(d.preset, float(kept(f"{d.preset}-{d.text}.kl", make).read_text()))


def inputs(**values):
    return lambda: (values, None)


DIVERGENCES = [
    Case(
        f"KL, size of {preset}, {text}",
        inputs(preset=preset, text=text),
        ours,
        [llama_quantize],
        2,
        timed=False,
    )
    for preset in PRESETS
    for text in ("licence", "manual")
]
TIME = Case("survey, plan and save", inputs(preset=PRESETS[0]), our_time, [], None, limit=300)
ROWS = [
    Row("model-study", "Quantizing SmolLM2-135M-Instruct", "nats a token", [TIME, *DIVERGENCES])
]
