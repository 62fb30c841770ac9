"""The definitions again, in loops over plain `transformers`, sharing no code with the package."""

from contextlib import ExitStack

import torch
import transformers
from torch.nn.functional import linear

STOP_TOKENS = (2, 3)
MIXERS = ("linear_attention", "conv", "mamba")


class Plain:
    def __init__(self, folder):
        load = transformers.AutoModelForCausalLM.from_pretrained
        self.model = load(folder, attn_implementation="eager").eval().requires_grad_(False)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.family = self.model.config.model_type
        self.n_heads = self.model.config.num_attention_heads
        base = self.model.base_model
        self.layers = base.h if hasattr(base, "h") else base.layers
        self.final_norm = _child(base, "norm", "ln_f", "final_layer_norm", "embedding_norm")
        self.post_norms = self.family in ("gemma2", "gemma3_text", "olmo2", "olmo3")
        config = self.model.config
        kinds = getattr(config, "layer_types", None) or ["attention"] * len(self.layers)
        self.attention_layers = [i for i, kind in enumerate(kinds) if kind not in MIXERS]
        self.gated = self.family in ("qwen3_5_text", "qwen3_next")
        self.write_scale = getattr(config, "residual_multiplier", 1)
        self.logit_scale = getattr(config, "logit_scale", 1) / getattr(config, "logits_scaling", 1)

    def attention(self, layer):
        return _child(self.layers[layer], "self_attn", "attn", "attention", "self_attention")

    def output(self, layer):
        return _child(self.attention(layer), "o_proj", "c_proj", "dense", "out_proj")

    def projection(self, layer, which):
        """The module that computes q or v, and a view of that part of its output by head."""
        attention = self.attention(layer)
        index = "qkv".index(which)
        d_head = self.W_O(layer).shape[1]
        if self.gated and which == "q":
            return attention.q_proj, lambda x: x[0].unflatten(-1, (-1, 2, d_head))[:, :, 0]
        if hasattr(attention, "v_proj"):
            return getattr(attention, f"{which}_proj"), lambda x: x[0].unflatten(-1, (-1, d_head))
        if hasattr(attention, "query_key_value"):
            return attention.query_key_value, lambda x: x[0].unflatten(-1, (-1, 3, d_head))[
                :, :, index
            ]
        n_kv = getattr(self.model.config, "num_key_value_heads", self.n_heads)
        return (
            _child(attention, "c_attn", "qkv_proj"),
            lambda x: (
                x[0].unflatten(-1, (-1, d_head)).split([self.n_heads, n_kv, n_kv], dim=1)[index]
            ),
        )

    def gate(self, seen, layer, position):
        """Head × d_head: what multiplies each head's output."""
        if not self.gated:
            return torch.ones(self.n_heads, 1)
        both = seen[self.attention(layer).q_proj][1][0, position]
        return both.reshape(self.n_heads, 2, -1)[:, 1].sigmoid()

    def W_O(self, layer):
        weight = self.output(layer).weight
        return (weight if self.family == "gpt2" else weight.T).unflatten(0, (self.n_heads, -1))

    def run(self, ids):
        """One full pass, and every module's first input and its output."""
        seen = {}
        with ExitStack() as stack:
            for module in self.model.modules():
                hook = module.register_forward_hook(
                    lambda m, x, y: seen.update({m: (x[0] if x else None, y)})
                )
                stack.enter_context(hook)
            return self.model(torch.tensor([ids]), output_attentions=True, use_cache=False), seen

    def frozen(self, norm, x, at):
        """A norm's linear part applied to x, with the scale that it has for the input `at`."""
        eps = getattr(norm, "variance_epsilon", None) or norm.eps
        if "LayerNorm" in type(norm).__name__:
            centred = x - x.mean(-1, keepdim=True)
            return centred / (at.var(correction=0) + eps).sqrt() * norm.weight
        gain = norm.weight + 1 if self.gated or self.family.startswith("gemma") else norm.weight
        return x / (at.pow(2).mean() + eps).sqrt() * gain

    def in_logits(self, x, seen, position, token, layer=None):
        """What x adds to a logit: from the residual stream, or from a layer's attention output."""
        if layer is not None and self.post_norms:
            norm = self.layers[layer].post_attention_layernorm
            x = self.frozen(norm, x, seen[norm][0][0, position])
        if layer is not None:
            x = x * self.write_scale
        x = self.frozen(self.final_norm, x, seen[self.final_norm][0][0, position])
        return self.logit_scale * x @ self.model.get_output_embeddings().weight[token].t()

    def encode(self, trial):
        """The prompt's tokens, and those that overlap a needle."""
        encoded = self.tokenizer(trial.prompt, return_offsets_mapping=True)
        needles = [trial.needle] if isinstance(trial.needle, str) else trial.needle
        chars = {trial.prompt.index(text) + i for text in needles for i in range(len(text))}
        needle = [
            j for j, span in enumerate(encoded["offset_mapping"]) if chars & set(range(*span))
        ]
        return encoded["input_ids"], needle

    def forced(self, trial):
        """The answer's tokens, and those that are more than the space before it."""
        space = "" if trial.prompt[-1].isspace() or trial.prompt.endswith(('"', ">")) else " "
        reply = self.tokenizer.encode(space + trial.answers[0], add_special_tokens=False)
        return reply, [
            t for t, token in enumerate(reply) if t or self.tokenizer.decode(token) != " "
        ]

    def scores(self, trial, reply=None, steps=None):
        """Method → step × layer × head. headkv has one step, and `mass` one a reply token."""
        if reply is None:
            reply, steps = self.forced(trial)
        prompt, needle = self.encode(trial)
        ids = prompt + reply
        out, seen = self.run(ids)
        names = ("locos", "locos_logit", "attention", "dla", "wu")
        result = {name: torch.zeros(len(steps), len(self.layers), self.n_heads) for name in names}
        for layer, patterns in zip(self.attention_layers, out.attentions, strict=True):
            module, part = self.projection(layer, "v")
            values = part(seen[module][1])
            for head in range(self.n_heads):
                own_values = values[:, head // (self.n_heads // values.shape[1])]
                for s, step in enumerate(steps):
                    n_visible = len(prompt) + step
                    token = reply[step]
                    alpha = patterns[0, head, n_visible - 1, :n_visible]
                    gate = self.gate(seen, layer, n_visible - 1)[head]
                    writes = (own_values[:n_visible] * gate) @ self.W_O(layer)[head]
                    weighted = alpha[:, None] * writes
                    phi = weighted @ self.model.get_output_embeddings().weight[token]
                    logit = self.in_logits(weighted, seen, n_visible - 1, token, layer)
                    for name, x in (("locos", phi), ("locos_logit", logit), ("attention", alpha)):
                        inside = x[needle].sum()
                        outside = (x.sum() - inside) * len(needle) / (n_visible - len(needle))
                        result[name][s, layer, head] = inside - outside
                    result["dla"][s, layer, head] = phi.sum()
                    j = int(alpha.argmax())
                    result["wu"][s, layer, head] = j in needle and ids[j] == token
        mass = torch.zeros(len(ids), len(self.layers), self.n_heads)
        on_needle = torch.stack(out.attentions)[:, 0][..., needle].sum(-1)
        mass[:, self.attention_layers] = on_needle.permute(2, 0, 1)
        headkv = mass[max(0, len(prompt) - 8) : len(prompt)].amax(0, keepdim=True)
        return result | {"headkv": headkv, "mass": mass[len(prompt) - 1 :]}

    def pooled(self, trials):
        each = [self.scores(trial) for trial in trials]
        return {name: torch.cat([one[name] for one in each]).mean(0) for name in each[0]}

    def logit_without_heads(self, ids, position, token):
        """The logit, and the part of it that no head writes: embedding, MLPs and biases."""
        out, seen = self.run(ids)
        rest = self.in_logits(seen[self.layers[0]][0][0, position], seen, position, token)
        for layer, block in enumerate(self.layers):
            mlp = block.post_feedforward_layernorm if self.post_norms else block.mlp
            rest += self.in_logits(seen[mlp][1][0, position], seen, position, token)
            if (bias := self.output(layer).bias) is not None:
                rest += self.in_logits(bias, seen, position, token, layer)
        if (bias := getattr(self.final_norm, "bias", None)) is not None:
            rest += linear(bias, self.model.get_output_embeddings().weight[token])
        return out.logits[0, position, token], rest

    def ablated(self, heads, site, mode, prompts=(), start=0):
        """A context in which the heads are ablated, from the position `start` on."""

        def activation(seen, layer):
            if site == "output":
                return seen[self.output(layer)][0][0].unflatten(-1, (self.n_heads, -1))
            module, part = self.projection(layer, "q")
            return part(seen[module][1])

        runs = [self.run(self.tokenizer.encode(prompt))[1] for prompt in prompts]
        stack = ExitStack()
        for layer, head in heads:
            means = [activation(seen, layer)[:, head].mean(0) for seen in runs]
            value = torch.stack(means).mean(0) if mode == "mean" else 0.0
            module, part = self.projection(layer, "q")

            def edit_query(_, __, y, head=head, value=value, part=part):
                part(y)[start:, head] = value

            def edit_output(_, x, head=head, value=value):
                x[0][0].unflatten(-1, (self.n_heads, -1))[start:, head] = value

            stack.enter_context(
                module.register_forward_hook(edit_query)
                if site == "query"
                else self.output(layer).register_forward_pre_hook(edit_output)
            )
        return stack

    def logits(self, ids):
        return self.model(torch.tensor([ids]), use_cache=False).logits[0]

    def greedy(self, prompt, limit):
        """With a full pass for every token."""
        ids = self.tokenizer.encode(prompt)
        reply = []
        while len(reply) < limit:
            token = int(self.logits(ids + reply)[-1].argmax())
            if token in STOP_TOKENS:
                break
            reply.append(token)
        return self.tokenizer.decode(reply).strip().partition("\n")[0].strip()

    def logprob(self, trial):
        ids = self.tokenizer.encode(trial.prompt)
        (reply, _) = self.forced(trial)
        logprobs = self.logits(ids + reply).log_softmax(-1)
        return sum(float(logprobs[len(ids) - 1 + t, token]) for t, token in enumerate(reply))


def _child(module, *names):
    return next(getattr(module, name) for name in names if hasattr(module, name))


class PlainPair:
    """One pair of a task, on a `Plain` model with separate projections."""

    def __init__(self, plain, task, index=0):
        self.plain = plain
        encode = plain.tokenizer.encode
        self.ids = {"clean": encode(task.clean[index]), "corrupted": encode(task.corrupted[index])}
        self.seen = {run: plain.run(ids)[1] for run, ids in self.ids.items()}
        self.tokens = plain.tokenizer.convert_tokens_to_ids([task.answer[index], task.rival[index]])
        self.gap = self.metric("clean") - self.metric("corrupted")

    def metric(self, run):
        answer, rival = self.plain.logits(self.ids[run])[-1, self.tokens]
        return float(answer - rival)

    def write(self, sender, run):
        plain, seen = self.plain, self.seen[run]
        if sender == "embed":
            return seen[plain.layers[0]][0][0]
        if sender.startswith("MLP"):
            block = plain.layers[int(sender[3:])]
            last = block.post_feedforward_layernorm if plain.post_norms else block.mlp
            return seen[last][1][0] * plain.write_scale
        layer, head = map(int, sender[1:].split("H"))
        z, output = (x[0] for x in seen[plain.output(layer)])
        write = z.unflatten(-1, (plain.n_heads, -1))[:, head] @ plain.W_O(layer)[head]
        if plain.post_norms:
            norm = plain.layers[layer].post_attention_layernorm
            write = torch.stack([plain.frozen(norm, *x) for x in zip(write, output, strict=True)])
        return write * plain.write_scale

    def moved(self, run, sender, layer, path, index, share):
        """A context in which one q, k or v input has moved by that share of the sender's change."""
        block = self.plain.layers[layer]
        change = self.write(sender, "clean") - self.write(sender, "corrupted")
        x = self.seen[run][block][0] + share * change
        projection = getattr(block.self_attn, f"{path}_proj")
        other = projection(getattr(block, "input_layernorm", lambda y: y)(x))
        count = self.plain.n_heads if path == "q" else self.plain.model.config.num_key_value_heads

        def edit(module, inputs, y):
            y.unflatten(-1, (count, -1))[:, :, index] = other.unflatten(-1, (count, -1))[
                :, :, index
            ]

        return projection.register_forward_hook(edit)

    def restored(self, run, source, edits):
        """The metric with some (kind, layer, head, positions) taken from the other run."""
        plain, seen = self.plain, self.seen[source]
        with ExitStack() as stack:
            for kind, layer, head, at in edits:
                block = plain.layers[layer]
                last = block.post_feedforward_layernorm if plain.post_norms else block.mlp

                def before(module, inputs, head=head, at=at):
                    x, other = inputs[0], seen[module][0]
                    if head is not None:
                        x, other = (
                            y.unflatten(-1, (plain.n_heads, -1))[:, :, head] for y in (x, other)
                        )
                    x[:, at] = other[:, at]

                def after(module, inputs, y, at=at):
                    y[:, at] = seen[module][1][:, at]

                if kind == "mlps":
                    stack.enter_context(last.register_forward_hook(after))
                else:
                    module = block if kind == "resid" else plain.output(layer)
                    stack.enter_context(module.register_forward_pre_hook(before))
            return self.metric(run)
