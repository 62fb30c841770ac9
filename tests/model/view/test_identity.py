"""No result outlives the model that it came from."""

import json
import shutil
import warnings
from pathlib import Path

import pandas as pd
import pytest
import tiny
import torch
import transformers
from cases import FIT, HELD_OUT
from safetensors.torch import load_file, save_file

import locos_tl as lt

QUICK = {"k": [1], "mode": "zero", "controls": [], "max_new_tokens": 1}
RUN = "run --model model --trials trials.jsonl --k 0,1 --mode zero --max-new-tokens 2"
TRANSPORT = "transport rows.csv --model model"


def scores_of(model):
    return lt.score_heads(model, FIT[:1], methods="locos", teacher_force=True)["locos"]


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weight(name):
    def edit(folder):
        weights = load_file(folder / "model.safetensors")
        weights[name] = weights[name] * 1.01
        save_file(weights, folder / "model.safetensors", {"format": "pt"})

    return edit


def edit_rope(folder):
    edit_json(folder / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 50.0})


def edit_template(folder):
    (folder / "chat_template.jinja").write_text(tiny.CHAT + "Well,")


CHANGES = [
    pytest.param(edit_weight("model.layers.1.self_attn.q_proj.weight"), "weights", id="query"),
    pytest.param(edit_weight("model.layers.1.mlp.up_proj.weight"), "weights", id="mlp"),
    pytest.param(edit_rope, "config", id="rope"),
    pytest.param(edit_template, "tokenizer", id="template"),
]


def test_the_least_change_to_any_one_weight_tensor_is_noticed(models):
    model = models("gpt2")
    scores = scores_of(model)
    weights = list(torch.nn.Module.parameters(getattr(model, "original_model", model)))
    assert len(weights) > 3 * 10
    generator = torch.Generator().manual_seed(0)
    for weight in weights:
        cell = tuple(int(torch.randint(size, (), generator=generator)) for size in weight.shape)
        before = weight.data[cell].clone()
        weight.data[cell] = before.nextafter(before + 1)
        try:
            with pytest.warns(UserWarning, match="differ in their weights"):
                lt.compare({"before": scores, "after": scores_of(model)})
        finally:
            weight.data[cell] = before
    assert scores_of(model).meta["identity"] == scores.meta["identity"]


@pytest.mark.parametrize(("change", "part"), CHANGES)
def test_old_scores_on_a_changed_model_are_used_with_a_warning(checkpoint, tmp_path, change, part):
    scores = scores_of(lt.load(checkpoint("llama"), device="cpu"))
    folder = shutil.copytree(checkpoint("llama"), tmp_path / "copy")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*differs")
        lt.ablation_curve(lt.load(folder, device="cpu"), HELD_OUT[:1], scores, **QUICK)
    change(folder)
    with pytest.warns(UserWarning, match=f"differs in its {part} from"):
        curve = lt.ablation_curve(lt.load(folder, device="cpu"), HELD_OUT[:1], scores, **QUICK)
    assert f"differs in its {part}" in repr(curve)


def test_a_full_fine_tune_is_no_stranger(checkpoint, tmp_path):
    scores = scores_of(lt.load(checkpoint("llama"), device="cpu"))
    tuned = transformers.AutoModelForCausalLM.from_pretrained(checkpoint("llama"))
    generator = torch.Generator().manual_seed(0)
    for weight in tuned.parameters():
        weight.data += 0.03 * torch.randn(weight.shape, generator=generator)
    tuned.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="differs in its weights"):
        curve = lt.ablation_curve(lt.load(tmp_path, device="cpu"), HELD_OUT[:1], scores, **QUICK)
    assert curve.trials["heads"].iloc[-1] == str(scores.top(1)[0])


@pytest.mark.parametrize("line", [RUN, TRANSPORT])
@pytest.mark.parametrize(("change", "part"), CHANGES[1:])
def test_a_changed_model_cannot_resume(command, line, change, part):
    rows = [{"prompt": f"Q{i // 2}", "response": "z" * (i + 1), "label": i % 2} for i in range(8)]
    pd.DataFrame(rows).to_csv("rows.csv", index=False)
    assert command(line)[0] == 0
    change(Path("model"))
    status, _, err = command(line)
    assert status == 1
    assert f"other settings ({part}" in err


@pytest.mark.filterwarnings("error")
def test_the_same_weights_under_another_name_and_pad_token_are_one_model(checkpoint):
    folders = checkpoint("llama"), checkpoint("llama", pad_token_id=2)
    found = {
        x.name: lt.score_heads(lt.load(x), FIT[:1], methods="locos", teacher_force=True)["locos"]
        for x in folders
    }
    assert "different models" not in repr(lt.compare(found, k=2))
