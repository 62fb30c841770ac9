"""What the contenders share. A contender loads what it needs, and returns the part to time."""

from collections.abc import Callable
from typing import Any

import torch
import transformers

import locos_tl as lt

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"

Timed = Callable[[lt.Trials], object]


def plain(attention: str, name: str = MODEL) -> tuple[Any, Any]:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation=attention, use_kernels=False
    )
    return model.eval(), transformers.AutoTokenizer.from_pretrained(name)


def floor(name: str = MODEL) -> Timed:
    """A plain `transformers` forward pass under SDPA, with the last logits only."""
    model, tokenizer = plain("sdpa", name)

    @torch.inference_mode()
    def run(trials: lt.Trials) -> None:
        for trial in trials:
            tokens = tokenizer(trial.prompt, return_tensors="pt")["input_ids"]
            model(tokens, logits_to_keep=1, use_cache=False)

    return run
