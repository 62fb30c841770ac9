"""The training recipes, and the new GPT-2-style model that each starts from."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from locos_tl.errors import InputError, one_of, whole_number
from locos_tl.io.files import writing_to
from locos_tl.sudoku.board import board_of

FORMAT = "locos_tl.sudoku_model"
VERSION = 1
BUNDLED = ("small", "search")


@dataclass(frozen=True)
class Shape:
    """The sizes of a model of pre-LayerNorm blocks with GELU, and an unembedding of its own."""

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


def bundled_folder(name: str) -> Path:
    return Path(str(files(__package__) / name))


@dataclass(frozen=True)
class Recipe:
    """All that decides a trained model.

    The target is every right move alike, and Muon trains the blocks' matrices at a rate that is
    flat, then falls. But with `backtracking` and no `slips`, training follows the paper: the
    target is the trace's next token, and AdamW follows a cosine.

    Attributes:
        backtracking: Puzzles may need guesses. Without it, singles solve them all.
        slips: If given, the traces and targets are those of `teacher`, which slips with this
            chance. The puzzles are then minimal, whatever `clues` says.
        grown_from: A bundled model that gives the embeddings and the last layers their start.
        cooling: The share of the steps over which Muon's rate falls to nothing.
    """

    size: int
    shape: Shape
    backtracking: bool
    clues: tuple[int, int]
    steps: int
    batch_size: int
    learning_rate: float
    weight_decay: float
    seed: int = 0
    slips: float | None = None
    grown_from: str | None = None
    cooling: float = 0.4

    @property
    def follows_paper(self) -> bool:
        return self.backtracking and self.slips is None

    def rate(self, step: int) -> float:
        progress = step / self.steps
        warm_up = min(1, (step + 1) / min(100, self.steps / 10))
        cosine = 0.01 + 0.99 * (1 + math.cos(math.pi * progress)) / 2
        decay = cosine if self.follows_paper else min(1, (1 - progress) / self.cooling)
        return self.learning_rate * warm_up * decay

    def untrained(self) -> Any:
        notes = {"sudoku": {"format": FORMAT, "version": VERSION, **asdict(self)}}
        return new_model(self.shape, board_of(self.size).d_vocab, self.seed, notes)


PRESETS = {
    "small": Recipe(
        size=6,
        shape=Shape(4, 3, 192, 384, n_ctx=48, positions=False, embedding_std=0.3),
        backtracking=False,
        clues=(9, 36),
        steps=4500,
        batch_size=96,
        learning_rate=0.01,
        weight_decay=0.03,
    ),
    "search": Recipe(
        size=6,
        shape=Shape(6, 3, 192, 384, n_ctx=192, positions=True, embedding_std=0.3),
        backtracking=True,
        clues=(0, 0),
        steps=6000,
        batch_size=64,
        learning_rate=0.005,
        weight_decay=0.03,
        slips=0.15,
        cooling=1.0,
        grown_from="small",
    ),
    "paper": Recipe(
        size=9,
        shape=Shape(8, 8, 576, 3456, n_ctx=300, positions=True, embedding_std=0.02),
        backtracking=True,
        clues=(17, 36),
        steps=20000,
        batch_size=512,
        learning_rate=1e-3,
        weight_decay=0.1,
    ),
}


def recipe_for(
    preset: str, size: int | None, steps: int | None, batch_size: int | None, seed: int
) -> Recipe:
    one_of("preset", preset, PRESETS)
    recipe = replace(PRESETS[preset], seed=whole_number("seed", seed))
    for name, value in (("steps", steps), ("batch_size", batch_size)):
        if value is not None:
            recipe = replace(recipe, **{name: whole_number(name, value, 1)})  # type: ignore[arg-type]
    if size is None or size == recipe.size:
        return recipe
    cells = board_of(size).n_cells
    low, high = (count * cells // recipe.size**2 for count in recipe.clues)
    shape = replace(recipe.shape, n_ctx=max(recipe.shape.n_ctx, cells + 12))
    return replace(recipe, size=size, shape=shape, clues=(low, high), grown_from=None)


def recipe_of(notes: dict[str, Any]) -> Recipe:
    """The recipe in a model's config."""
    try:
        known = {name: notes[name] for name in Recipe.__dataclass_fields__ if name in notes}
        known |= {"shape": Shape(**notes["shape"]), "clues": tuple(notes["clues"])}
        return Recipe(**known)
    except (KeyError, TypeError) as error:
        raise InputError(f"The model's config.json is damaged ({error!r}): restore it.") from None
