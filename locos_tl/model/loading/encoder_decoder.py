"""Encoder-decoders, of which we read the attention patterns and nothing else."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from locos_tl.errors import InputError, ModelError, first_line, warn
from locos_tl.maths.statistics import relative_error
from locos_tl.model import Hook, Model
from locos_tl.model.view import internals
from locos_tl.model.view.hook_points import HookPoints

Pattern = Float[Tensor, "head query key"]

ATTENTIONS = {
    "cross": "decoder_blocks.{}.cross_attn.hook_pattern",
    "encoder": "encoder_blocks.{}.attn.hook_pattern",
    "decoder": "decoder_blocks.{}.self_attn.hook_pattern",
}


class Inputs(NamedTuple):
    encoder: list[int]
    decoder: list[int]

    def shape(self, attention: str) -> tuple[int, int]:
        """The shape of a pattern: queries × keys."""
        queries = self.encoder if attention == "encoder" else self.decoder
        keys = self.decoder if attention == "decoder" else self.encoder
        return len(queries), len(keys)

    def tensors(self, device: torch.device) -> tuple[Tensor, dict[str, Tensor]]:
        """The tokens and the keywords of a pass."""
        tokens = torch.tensor([self.encoder], device=device)
        options = {
            "attention_mask": torch.ones_like(tokens),
            "decoder_input_ids": torch.tensor([self.decoder], device=device),
        }
        return tokens, options


_PROBE = Inputs([3, 4, 5, 6, 7], [0, 4, 6])


class Seq2Seq:
    """A bridge around an encoder-decoder."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.root = model.original_model
        self.name = internals.checkpoint_name(self.root.config)
        self.hooks = HookPoints(model)

    def describe(self) -> dict[str, Any]:
        return {
            "model": self.name,
            "revision": internals.checkpoint_commit(self.root.config),
            "architecture": type(self.root).__name__,
            "dtype": str(self.root.dtype).removeprefix("torch."),
        }

    def encode(self, prompt: str, response: str) -> Inputs:
        """The inputs as in training: the decoder reads its start token, then the response."""
        tokenizer = self.model.tokenizer
        encoder = tokenizer(prompt, verbose=False)["input_ids"]
        labels = tokenizer(text_target=response, verbose=False)["input_ids"]
        for part, tokens in (("prompt", encoder), ("response", labels)):
            if len(tokens) > self.model.cfg.n_ctx:
                raise InputError(
                    f"The {part} has {len(tokens)} tokens, but the context of {self.name} holds "
                    f"{self.model.cfg.n_ctx}. Nothing is truncated: shorten it."
                )
            if tokenizer.unk_token_id in tokens and tokenizer.unk_token != tokenizer.eos_token:
                warn(f"{self.name} has no token for some of the {part}, and reads it as unknown.")
        shifted = self.root.prepare_decoder_input_ids_from_labels(labels=torch.tensor([labels]))
        return Inputs(encoder, shifted[0].tolist())

    def each_pattern(self, inputs: Inputs, attention: str, look: Callable[[Pattern], None]) -> None:
        """Show `look` that kind of attention in one layer after another."""
        names = [ATTENTIONS[attention].format(layer) for layer in range(self._depth(attention))]
        shown: list[str] = []

        def watcher(name: str) -> Hook:
            def watch(pattern: Tensor, hook: Any) -> None:
                if pattern.shape[2:] == inputs.shape(attention) and pattern.min() >= 0:
                    shown.append(name)
                    look(pattern[0])

            return name, watch

        tokens, options = inputs.tensors(self.root.device)
        with (
            torch.no_grad(),
            internals.evaluating(torch.nn.Module.modules(self.root)),
            self.hooks.attached(watcher(name) for name in names if name in self.hooks),
        ):
            self.model(tokens, **options)
        if shown != names:
            raise self.cannot_vouch(f"its hooks do not show each layer's {attention} attention")

    def _depth(self, attention: str) -> int:
        return len(
            self.model.encoder_blocks if attention == "encoder" else self.model.decoder_blocks
        )

    def cannot_vouch(self, cause: str) -> ModelError:
        return ModelError(
            f"{type(self.root).__name__} ({self.name}) fails the self-check, so we cannot vouch "
            f"for its numbers: {cause}. Try the newest TransformerLens."
        )


@torch.no_grad()
def own_patterns(checkpoint: Any) -> dict[str, Float[Tensor, "layer head query key"]]:
    """The model's attention on a few tokens, from before TransformerLens has touched it."""
    tokens, options = _PROBE.tensors(checkpoint.device)
    output = checkpoint(tokens, **options, output_attentions=True)
    return {
        kind: torch.cat([pattern.cpu() for pattern in output[f"{kind}_attentions"]]).float()
        for kind in ATTENTIONS
    }


def require_same_patterns(model: Model, own: dict[str, Tensor]) -> None:
    bridge = Seq2Seq(model)
    tolerance = 1e-3 if bridge.root.dtype.itemsize >= 4 else 0.1
    for kind, want in own.items():
        got: list[Tensor] = []
        try:
            bridge.each_pattern(_PROBE, kind, got.append)
        except ValueError as error:  # as in TransformerLens 3.9, whose T5 blocks return too much
            cause = f"the bridge cannot run it ({first_line(error)})"
            raise bridge.cannot_vouch(cause) from error
        if relative_error(torch.stack([pattern.cpu() for pattern in got]), want) > tolerance:
            raise bridge.cannot_vouch(f"its {kind} attention differs from that in transformers")
