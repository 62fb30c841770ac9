"""The code that knows TransformerLens's versions and the architectures, and its basic types."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from jaxtyping import Float
from torch import Tensor

Tokens = Sequence[int]
Hook = tuple[str, Callable[..., Tensor | None]]  # a hook point's name, and what runs there
KeysOrValues = Float[Tensor, "batch kv_head pos d_head"]
Past = list[tuple[KeysOrValues, KeysOrValues]]  # the KV cache: one pair a layer


class Model(Protocol):
    """A `TransformerBridge` or a `HookedTransformer`. The two have no base class in common."""

    cfg: Any
    tokenizer: Any
    embed: Any
    blocks: Any
    unembed: Any
    generate: Any
    hook_dict: dict[str, Any]

    def __call__(self, tokens: Any, **options: Any) -> Tensor: ...
