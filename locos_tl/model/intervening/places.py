"""Which token stands where in the current pass. An edit of chosen tokens needs to know that.

Our own batches say so, as they know each row's prompt, however it is cut into chunks. For a plain
call of the model, `PlainPasses` works it out from the padding and from the passes before.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cache, wraps
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from locos_tl.errors import InputError
from locos_tl.heads import Choice, Marks
from locos_tl.model import Hook, Model
from locos_tl.model.view import internals
from locos_tl.model.view.hook_points import TokenHook


@dataclass(frozen=True, eq=False)
class Places:
    """The positions of all that a batch has read, with −1 at padding. A pass reads the last."""

    positions: Int[Tensor, "batch key"]
    marks: Sequence[Marks]  # of each row's prompt
    is_plain: bool = False  # a call of the user's own
    _chosen: dict[Choice, Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, real: Bool[Tensor, "batch key"], marks: Sequence[Marks]) -> "Places":
        """The places of rows whose tokens are where `real` is true."""
        return cls((real.cumsum(-1) - 1).masked_fill(~real, -1), marks)

    def chosen(self, choice: Choice, count: int) -> Bool[Tensor, "batch count"]:
        """Which of the last `count` tokens are among the chosen positions."""
        if choice not in self._chosen:
            rows = zip(self.marks, self.positions, strict=True)
            self._chosen[choice] = torch.stack([x.holds(choice, at) for x, at in rows])
        return self._chosen[choice][:, -count:]


_ours: ContextVar[Callable[[], Places] | None] = ContextVar("places", default=None)


@contextmanager
def reading(real: Bool[Tensor, "batch key"], marks: Sequence[Marks]) -> Iterator[None]:
    """A block for one of our passes, which tells the edits where its tokens stand."""
    token = _ours.set(cache(lambda: Places.of(real, marks)))
    try:
        yield
    finally:
        _ours.reset(token)


def our_places() -> Places:
    """The places of the pass that we are making."""
    places = _ours.get()
    assert places is not None
    return places()


class _Call(TokenHook):
    """A hook that only calls a function."""

    def __init__(self, function: Callable[[], None]) -> None:
        super().__init__("")
        self._function = function

    def __call__(self, x: Tensor, hook: Any) -> None:
        self._function()


class PlainPasses(TokenHook):
    """A hook that follows the user's own calls of a model. It goes on the embedding.

    A pass that has no KV cache begins a prompt, unless `generate` is reading its reply again.

    Args:
        sources: The marks of prompts that those of the calls are known to line up with.
    """

    def __init__(self, model: Model, sources: Sequence[Marks] = ()) -> None:
        super().__init__("")
        self._model = model
        self._sources = sources
        self._places: Places | None = None
        self._was_asked = False
        self._is_of_this_pass = False
        self._longest = 0  # of the passes so far
        self._in_generate: int | None = None  # how many passes it has made

    @property
    def hooks(self) -> list[Hook]:
        return [("hook_embed", self), ("blocks.0.hook_resid_pre", _Call(self._require_places))]

    def _require_places(self) -> None:
        """Refuse a pass that we did not see begin, as the places are those of an earlier one."""
        if not (_ours.get() or self._is_of_this_pass):
            raise InputError(
                "This pass skipped the embedding, so an edit cannot tell its positions. A "
                "HookedTransformer's generate does that: call it inside the edit's `with` block."
            )
        self._is_of_this_pass = False

    def places(self) -> Places:
        """The places of the current pass, whether it is ours or the user's."""
        if _ours.get():
            return our_places()
        if self._places is None:
            raise InputError("An edit of some positions needs all of its fwd_hooks, and tokens.")
        self._was_asked = True
        return self._places

    @contextmanager
    def following_generate(self) -> Iterator[None]:
        generate = self._model.generate

        @wraps(generate)
        def counting(*arguments: Any, **options: Any) -> Any:
            watching = self._model.blocks[0].register_forward_pre_hook(watch, with_kwargs=True)
            with watching, internals.swapped(self, "_in_generate", 0):
                return generate(*arguments, **options)

        def watch(block: Any, args: tuple[Any, ...], options: dict[str, Any]) -> None:
            """A HookedTransformer's `generate` skips the embedding's hook."""
            if not (_ours.get() or self._is_of_this_pass):
                self._guess(args[0])(args, options)

        with internals.swapped(self._model, "generate", counting):
            yield

    def __call__(self, embeddings: Float[Tensor, "batch pos d_model"], hook: Any) -> None:
        """Guess the places from the embeddings, and mend the guess from the first block's mask."""
        if _ours.get():
            return
        mend = self._guess(embeddings)

        def once(block: Any, args: tuple[Any, ...], options: dict[str, Any]) -> None:
            handle.remove()
            mend(args, options)

        handle = self._model.blocks[0].register_forward_pre_hook(once, with_kwargs=True)

    def _guess(self, embeddings: Float[Tensor, "batch pos d_model"]) -> Callable[..., None]:
        """Begin a pass. Returns the function that mends the guess from a block's arguments."""
        rows, width, _ = embeddings.shape
        before = self._places if self._places and len(self._places.marks) == rows else None
        real = self._before_the_last_pads(embeddings)
        self._places = guess = self._after(before, real, has_a_cache=width == 1)
        self._was_asked, self._is_of_this_pass = False, True
        keys_with_a_cache = width + before.positions.shape[1] if before else -1

        def mend(args: tuple[Any, ...], options: dict[str, Any]) -> None:
            is_token, n_keys = _unmasked(args, options, real)
            has_a_cache = n_keys > 1 if width == 1 else n_keys == keys_with_a_cache
            self._places = self._after(before, real if is_token.all() else is_token, has_a_cache)
            if self._was_asked and not self._places.positions.equal(guess.positions):
                raise InputError(
                    "In a padded batch or with a KV cache, positions are not known yet at the "
                    "embedding: edit blocks.0.hook_resid_pre."
                )
            self._longest = max(self._longest, width)
            if self._in_generate is not None:
                self._in_generate += 1

        return mend

    def _after(self, before: Places | None, real: Tensor, has_a_cache: bool) -> Places:
        """The places of a pass over tokens that are `real`, after the pass `before`."""
        if before and has_a_cache:
            real = torch.cat([before.positions >= 0, real], dim=1)
        if before and (has_a_cache or self._in_generate):
            marks = before.marks
        else:
            marks = [self._marks(row, length) for row, length in enumerate(real.sum(-1).tolist())]
        return replace(Places.of(real, marks), is_plain=True)

    def _marks(self, row: int, length: int) -> Marks:
        """A source's marks, if the row is as long, or has grown from there a token at a time."""
        source = self._sources[row % len(self._sources)] if self._sources else None
        if source and source.length <= length <= max(source.length, self._longest + 1):
            return source
        return Marks(length)

    def _before_the_last_pads(self, embeddings: Tensor) -> Bool[Tensor, "batch pos"]:
        """The tokens before each row's last pads. In the longest row, pad tokens are text.

        TransformerLens makes no mask for a batch that is padded on the right, as none is needed.
        """
        pad = getattr(self._model.tokenizer, "pad_token_id", None)
        rows, width, _ = embeddings.shape
        if pad is None or rows == 1 or width == 1:
            return torch.ones(rows, width, dtype=torch.bool)
        pad_embedding = self._model.embed.W_E[pad].to(embeddings)
        # Some models scale their embeddings, which leaves every sign as it is.
        is_pad = (embeddings.sign() == pad_embedding.sign()).all(-1).cpu()
        n_pads = is_pad.flip(1).cumprod(1).sum(1)
        return torch.arange(width) < (width - n_pads + n_pads.min())[:, None]


def _unmasked(
    args: tuple[Any, ...], options: dict[str, Any], like: Bool[Tensor, "batch pos"]
) -> tuple[Bool[Tensor, "batch pos"], int]:
    """The new tokens that a block's mask lets attend to themselves, and its number of keys. With no
    mask, all tokens are real, and a single one is taken to follow others.
    """
    positional = (x for x in args if isinstance(x, Tensor) and x.ndim == 4)
    mask = options.get("attention_mask", next(positional, None))
    width = like.shape[1]
    if not isinstance(mask, Tensor):
        return torch.ones_like(like), max(2, width)
    if mask.ndim == 2:
        return (mask[:, -width:] != 0).cpu(), mask.shape[1]
    own_keys = mask[:, 0].diagonal(max(0, mask.shape[3] - width), 1, 2)
    is_token = own_keys if mask.dtype == torch.bool else own_keys == 0
    return is_token.cpu().expand(like.shape), mask.shape[3]
