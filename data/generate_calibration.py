"""Write the model study's default text: SmolLM2 continues openings of many kinds.

Legal text and software manuals are left out, so that the benchmarks can judge on them.
"""

from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import toolkit as tk
from toolkit.models import checkpoint, layers
from toolkit.models.llama import Llama

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TARGET = Path(__file__).parents[1] / "toolkit/models/calibration.txt"
TOKENS, CHOICES = 330, 200  # in a passage; to sample each from
OPENINGS = [
    "The river burst its banks on Tuesday night, officials said, closing 14 roads and",
    "Shares fell 3.2% after the central bank raised interest rates for the third time. Analysts",
    "With two minutes left and the score at 2-2, the visitors",
    "The Bronze Age collapse (c. 1200 BC) was a period in which",
    "Geography\n\nThe island lies 240 km (150 mi) off the coast, and its",
    "Mitochondria are organelles that",
    "Abstract. We measure the thermal conductivity of thin films between 4 K and 300 K. Our",
    "A 54-year-old patient presented with fever, a dry cough and",
    "Whether a belief can be justified without being true is",
    '"You never told me about the lighthouse," she said.\n\n"You never asked."\n\nHe',
    "It was in the winter of that year, when my uncle's affairs had fallen into disorder, that I",
    "The airlock hissed. Nobody had been aboard for ninety years, and yet",
    "Once upon a time, a small fox who could not sleep",
    "The tide goes out, the herons stay,\nThe marsh is silver, then is grey;\n",
    "ACT II. SCENE 1. A kitchen, at dawn.\n\nCOOK: Who left the door open?\nPORTER:",
    "Lentil soup\n\nIngredients:\n- 200 g red lentils\n- 1 onion, chopped\n-",
    "ok so my bike keeps making this weird clicking noise lol, anyone know",
    "Subject: Re: Thursday's meeting\n\nHi all,\n\nThanks for the notes. Two things:",
    "2 out of 5 stars. I wanted to like these headphones, but",
    "Day 3: we left the hostel at 6:30 and took the bus to",
    "The symphony's second movement, in D minor, opens with",
    "Mr. Speaker, the budget before this House",
    "Q: How did you get started in beekeeping?\nA: Well, honestly,",
    "Theorem 2.1. Let $f: [a, b] \\to \\mathbb{R}$ be continuous. Then",
    "Problem: A train covers 180 km in 2.5 hours. How far does it go in 40 minutes?\nSolution:",
    "| Year | Region | Rainfall (mm) | Change |\n|---|---|---|---|\n| 1998 | North | 812 | +4% |\n",
    "References\n\n[1] Journal of Applied Ecology, vol. 41, no. 3, pp. 512-529, 2004.\n[2]",
    "import heapq\n\n\ndef shortest_path(graph, start, goal):\n",
    "#include <stdio.h>\n#include <stdlib.h>\n\nstruct node {\n",
    "const form = document.querySelector('#signup');\nform.addEventListener(",
    "SELECT c.region, SUM(o.total) AS revenue\nFROM orders o\n",
    '<div class="card">\n  <h2>Opening hours</h2>\n',
    '{\n  "id": 4417,\n  "title": "Garden hose",\n  "tags": [',
    "public class Inventory {\n    private final Map<String, Integer> stock",
    "La ville est située au bord d'un lac, et son histoire",
    "Die Bahn kündigte am Montag an, dass",
    "El cultivo del olivo en el sur del país",
    "春天到了，山上的花都开了。",
    "Зимой в этом городе рано темнеет, и",
    "HOW TO SHARPEN A CHISEL\n\nStep 1.",
    "In the beginning there was only water, the old story says, and",
    "Unemployment and inflation are linked, economists argue, because",
]
QUESTIONS = [
    "Why is the sky blue?",
    "Plan a cheap weekend in the mountains for two.",
    "Write a function that merges two sorted lists.",
    "Rewrite this politely: send me the report now.",
    "What is 17 * 23? Show your steps.",
    "I feel nervous about my exam tomorrow. Any advice?",
    "Compare trains and planes in a short list.",
    "Tell me a story about a robot gardener.",
]
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


class Memory:
    """One block's attention for one new token of each passage."""

    def __init__(self, llama, passages):
        self.llama, self.seen = llama, 0
        self.shape = passages, llama.shared_heads, -1, llama.head_size
        self.keys, self.values = np.zeros((2, *self.shape[:2], TOKENS, llama.head_size), "f4")

    def __call__(self, q, k, v):
        turns = np.exp(1j * self.seen * self.llama.frequencies).astype("c8")
        q, k = ((x.reshape(self.shape).view("c8") * turns).view("f4") for x in (q, k))
        self.keys[:, :, self.seen, None], self.values[:, :, self.seen, None] = k, v.reshape(k.shape)
        self.seen += 1
        weights = layers.softmax(q @ self.keys[:, :, : self.seen].mT * self.llama.head_size**-0.5)
        return (weights @ self.values[:, :, : self.seen]).reshape(len(q), -1)


def continued(llama, passages, rng):
    llama.weight = {name: llama.file[name] for name in llama.file}.get
    memories = [Memory(llama, len(passages)) for _ in range(llama.depth)]
    special = llama.file.metadata["tokenizer.ggml.token_type"] != 1
    for step in range(TOKENS - 1):
        x = llama.embed(np.array([passage[step] for passage in passages]))
        for layer, memory in enumerate(memories):
            x = llama.block(layer, x, llama.project, memory)
        [logits] = llama.project([llama.head], llama.norm(x), None)
        for passage, row in zip(passages, np.where(special, -np.inf, logits), strict=True):
            if len(passage) == step + 1:
                row[passage] -= 0.5  # discourages loops
                top = np.argpartition(row, -CHOICES)[-CHOICES:]
                passage.append(int(top[np.argmax(row[top] + rng.gumbel(size=CHOICES))]))
    return passages


if __name__ == "__main__":
    path, rng = checkpoint.download(MODEL), np.random.default_rng(0)
    llama = Llama(checkpoint.as_gguf(tk.load(path), path.parent, MODEL))
    prompts = OPENINGS + [CHAT.format(question) for question in QUESTIONS]
    passages = continued(llama, [llama.encode(prompt) for prompt in prompts], rng)
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    texts = [tokenizer.decode(passage, skip_special_tokens=False) for passage in passages]
    texts[len(OPENINGS) :] = [text + "<|im_end|>" for text in texts[len(OPENINGS) :]]
    TARGET.write_text("\n\n".join(rng.permutation(texts)) + "\n", encoding="utf-8")
