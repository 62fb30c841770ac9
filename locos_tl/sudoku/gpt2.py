"""A new GPT-2-style model over a list of words, to train from scratch and then `load`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from locos_tl.io.files import writing_to


@dataclass(frozen=True)
class Shape:
    """Pre-LayerNorm blocks with GELU, and an unembedding of its own."""

    n_layers: int
    n_heads: int
    d_model: int
    d_mlp: int
    n_ctx: int
    positions: bool  # if not, the position embedding stays zero
    embedding_std: float


def new_model(shape: Shape, d_vocab: int, seed: int, notes: Mapping[str, Any]) -> Any:
    """A `transformers` model whose config also holds `notes`. Its last token ends a text."""
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=d_vocab,
        n_positions=shape.n_ctx,
        n_embd=shape.d_model,
        n_layer=shape.n_layers,
        n_head=shape.n_heads,
        n_inner=shape.d_mlp,
        activation_function="gelu",
        tie_word_embeddings=False,
        bos_token_id=None,
        eos_token_id=d_vocab - 1,
        **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
        **notes,
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = GPT2LMHeadModel(config)
        torch.nn.init.normal_(model.transformer.wte.weight, std=shape.embedding_std)
    if not shape.positions:
        model.transformer.wpe.requires_grad_(False).weight.zero_()
    return model


@torch.no_grad()
def grow_from(model: Any, folder: Path) -> None:
    """Make a new model compute what a shallower one does, whose layers become its last.

    The layers in front of them write nothing, until training gives them something to write.
    """
    from transformers import GPT2LMHeadModel

    smaller: Any = GPT2LMHeadModel.from_pretrained(folder)
    n_new = len(model.transformer.h) - len(smaller.transformer.h)
    for block in model.transformer.h[:n_new]:
        block.attn.c_proj.weight.zero_()
        block.mlp.c_proj.weight.zero_()
    model.transformer.h[n_new:].load_state_dict(smaller.transformer.h.state_dict())
    for part in ("transformer.wte", "transformer.ln_f", "lm_head"):
        model.get_submodule(part).load_state_dict(smaller.get_submodule(part).state_dict())


def save_model(trained: Any, words: Sequence[str], pad: str, folder: Path) -> None:
    """Write a model folder. `config.json` comes last, so a folder that has one is whole."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token=pad))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, pad_token=pad, eos_token=words[-1])
    folder.mkdir(parents=True, exist_ok=True)
    with writing_to(folder), TemporaryDirectory(dir=folder) as draft:
        trained.save_pretrained(draft)
        tokenizer.save_pretrained(draft)
        for path in sorted(Path(draft).iterdir(), key=lambda path: path.name == "config.json"):
            path.chmod(Path(draft, "config.json").stat().st_mode)  # safetensors writes 0600
            path.replace(folder / path.name)
