"""An oracle for results under hooks, which reads each sequence alone and whole."""

import torch

from locos_tl.maths import phi


class Alone:
    """The definitions, with one `run_with_hooks` for each prediction."""

    def __init__(self, model, hooks):
        self.model = model
        self.hooks = hooks
        self.layers = [i for i in range(model.cfg.n_layers) if self.name(i, "z") in model.hook_dict]

    def name(self, layer, part):
        return f"blocks.{layer}.attn.hook_{part}"

    def encode(self, trial):
        encoded = self.model.tokenizer(trial.prompt, return_offsets_mapping=True)
        offsets = enumerate(encoded["offset_mapping"])
        needle = [i for i, (a, b) in offsets if any(a < y and b > x for x, y in trial.spans)]
        space = "" if trial.prompt[-1].isspace() else " "
        answer = self.model.tokenizer.encode(space + trial.answers[0], add_special_tokens=False)
        steps = [t for t, x in enumerate(answer) if t or self.model.tokenizer.decode(x) != " "]
        return encoded["input_ids"], needle, answer, steps

    @torch.no_grad()
    def logits(self, ids, more=()):
        return self.model.run_with_hooks(torch.tensor([ids]), fwd_hooks=[*self.hooks, *more])[0, -1]

    def saved(self, ids, names):
        seen = {}
        self.logits(ids, [(n, lambda x, hook, n=n: seen.update({n: x[0].clone()})) for n in names])
        return seen

    def logprob(self, ids, answer, more=()):
        each = [
            self.logits(ids + answer[:t], more).log_softmax(-1)[x] for t, x in enumerate(answer)
        ]
        return float(sum(each))

    def greedy(self, ids, count, more=()):
        reply = []
        while len(reply) < count and (token := int(self.logits(ids + reply, more).argmax())) > 3:
            reply.append(token)
        return self.model.tokenizer.decode(reply)

    def locos(self, trial):
        ids, needle, answer, steps = self.encode(trial)
        scores = torch.zeros(len(steps), self.model.cfg.n_layers, self.model.cfg.n_heads)
        for row, step in enumerate(steps):
            names = [self.name(i, part) for i in self.layers for part in ("pattern", "v")]
            if is_gated := getattr(self.model.cfg, "gated_q_proj", False):
                names += [self.name(i, "q_gate") for i in self.layers]
            seen = self.saved(ids + answer[:step], names)
            u = self.model.W_U[:, answer[step]].detach()[None]
            for i in self.layers:
                pattern = seen[self.name(i, "pattern")][:, -1:]
                W_O = self.model.blocks[i].attn.W_O.detach()
                if is_gated:
                    W_O = W_O * seen[self.name(i, "q_gate")][-1].sigmoid().reshape(len(W_O), -1, 1)
                written = phi(pattern, seen[self.name(i, "v")], W_O, u)[:, 0]
                inside = written[:, needle].sum(-1)
                others = written.shape[1] - len(needle)
                scores[row, i] = inside - (written.sum(-1) - inside) * len(needle) / others
        return scores.mean(0)


def silenced(head):
    def silence(q, hook):
        q[:, :, head[1]] = 0

    return [(f"blocks.{head[0]}.attn.hook_q", silence)]
