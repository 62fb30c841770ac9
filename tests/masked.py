"""A plain pass that holds every key, and hides those that a small cache had dropped by then."""

import torch
import transformers
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS


def masked_logits(folder, tokens, drops, added=None):
    """`drops` maps a length to the positions that each layer's groups kept at that length.

    `added` maps a layer, head and query to what is added to its scores, position by position.
    """

    def attend(module, q, k, v, mask, scaling=None, softcap=None, s_aux=None, **options):
        window = options.get("sliding_window")
        z = torch.zeros_like(q)
        for head in range(q.shape[1]):
            group = head * k.shape[1] // q.shape[1]
            for at in range(q.shape[2]):
                length = max((length for length in drops if length <= at), default=0)
                kept = drops[length][module.layer_idx][group].tolist() if length else []
                seen = [j for j in [*kept, *range(length, at + 1)] if not window or j > at - window]
                gone = [] if window else sorted(set(range(length)) - set(kept))
                keys = [k[0, group, seen], *[k[0, group, gone].mean(0, True)] * len(gone)]
                values = [v[0, group, seen], *[v[0, group, gone].mean(0, True)] * len(gone)]
                scores = torch.cat(keys) @ q[0, head, at] * (scaling or q.shape[3] ** -0.5)
                if softcap:
                    scores = softcap * torch.tanh(scores / softcap)
                if added:
                    scores[: len(seen)] += added(module.layer_idx, head, at)[seen]
                sink = [] if s_aux is None else [s_aux[head, None]]
                weights = torch.cat([scores, *sink]).softmax(0)[: len(scores)]
                z[0, head, at] = weights @ torch.cat(values)
        return z.transpose(1, 2), None

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    vars(model.config)["_attn_implementation_internal"] = "masked"
    ALL_ATTENTION_FUNCTIONS["masked"] = attend
    try:
        with torch.no_grad():
            return model(torch.tensor([tokens]), use_cache=False).logits[0]
    finally:
        del ALL_ATTENTION_FUNCTIONS["masked"]
