"""llama.cpp's programs: the rival quantizer, and the judge of both sides."""

import re
import subprocess

from benchmarks.install import llama_program

CONTEXT = 512


def run(program, *args):
    if not (path := llama_program(program)):
        raise RuntimeError(f"{program} is not installed; run `python -m benchmarks.install`")
    done = subprocess.run([path, *map(str, args)], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(f"{program} failed: {done.stderr[-500:]}")
    return done.stdout + done.stderr


def _on_text(program, model, text, threads, *args):
    # Flash attention is several times slower in a build without AVX.
    options = ("-c", CONTEXT, "-b", CONTEXT, "-t", threads, "-fa", "off", "--no-escape")
    return run(program, "-m", model, "-f", text, *options, *args)


def importance(model, text, out, threads):
    _on_text("llama-imatrix", model, text, threads, "-o", out, "--parse-special", "--no-ppl")


def quantize(model, importance, preset, out, threads):
    run("llama-quantize", "--imatrix", importance, model, out, preset, threads)


def record_logits(model, text, out, threads):
    _on_text("llama-perplexity", model, text, threads, "--kl-divergence-base", out)


def judge(model, text, logits, threads, runs):
    """The figures over the first runs of the text, under the names that `evaluate` gives them."""
    options = "--kl-divergence-base", logits, "--kl-divergence"
    for _ in range(3):  # on a busy machine it can exit before its last lines are written
        log = _on_text("llama-perplexity", model, text, threads, *options)
        if line := re.search(rf"^ +{runs} (.*±.*%)$", log, re.MULTILINE):
            perplexity, _, divergence, _, agreement = map(float, re.findall(r"(\S+) ±", line[1]))
            return {
                "perplexity": perplexity,
                "kl_divergence": divergence,
                "top_token_agreement": agreement / 100,
            }
    raise RuntimeError(f"llama-perplexity gave no figures for run {runs}: {log[-500:]}")
