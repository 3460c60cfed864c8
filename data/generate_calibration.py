"""Write the model study's default text: SmolLM2 continues openings of many kinds.

Needs torch and transformers. Legal text and software manuals are left out, so that the benchmarks
can judge on them.
"""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TARGET = Path(__file__).parents[1] / "toolkit/models/calibration.txt"
NEW_TOKENS = 310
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

if __name__ == "__main__":
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    chats = [
        tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], tokenize=False, add_generation_prompt=True
        )
        for question in QUESTIONS
    ]
    prompts = OPENINGS + chats
    inputs = tokenizer(prompts, return_tensors="pt", padding=True)
    rows = model.generate(
        **inputs,
        do_sample=True,
        top_k=200,
        repetition_penalty=1.05,
        min_new_tokens=NEW_TOKENS,
        max_new_tokens=NEW_TOKENS,
    )
    endings = tokenizer.batch_decode(rows[:, -NEW_TOKENS:], skip_special_tokens=True)
    closings = [""] * len(OPENINGS) + [tokenizer.eos_token] * len(chats)
    passages = map("".join, zip(prompts, endings, closings, strict=True))
    TARGET.write_text("\n\n".join(passages) + "\n", encoding="utf-8")
