"""The tokenizer is the checkpoint's own, and tokens are shown as the text that they cover."""

import shutil

import huggingface_hub
import pytest
import tiny
import transformers
from cases import FIT, MILL, ROME, assert_close
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

import locos_tl as lt

COMMIT = "0" * 40
TEXT = st.text("ab .\n\té麒麟🦊👩\u200d\u0301")


def with_tokenizer(checkpoint, folder, tokenizer):
    shutil.copytree(checkpoint("llama"), folder, ignore=shutil.ignore_patterns("tokenizer*"))
    tokenizer.save_pretrained(folder)
    return lt.load(folder, device="cpu")


@pytest.fixture(scope="module")
def byte_fallback(checkpoint, tmp_path_factory):
    """As Llama-2's: a character that is not in the vocabulary becomes a token for each byte."""
    pieces = ["<pad>", "<s>", "</s>", "▁", *"abx.", *(f"<0x{byte:02X}>" for byte in range(256))]
    core = Tokenizer(models.BPE({x: i for i, x in enumerate(pieces)}, [], byte_fallback=True))
    core.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence(steps)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="</s>", pad_token="<pad>"
    )
    return with_tokenizer(checkpoint, tmp_path_factory.mktemp("bytes") / "model", tokenizer)


@pytest.fixture
def only_a_revision(checkpoint, tmp_path, monkeypatch):
    """An offline cache that holds one revision of org/name. Its tokenizer does not add its BOS."""
    repository = tmp_path / "models--org--name"
    shutil.copytree(checkpoint("llama", adds_bos=False), repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs" / "step1").write_text(COMMIT)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return repository


def test_a_revision_brings_its_own_tokenizer(only_a_revision, checkpoint):
    model = lt.load("org/name", revision="step1", device="cpu")
    got = lt.score_heads(model, FIT, teacher_force=True)["locos"]
    local = lt.load(checkpoint("llama", adds_bos=False), device="cpu")
    assert_close(got.values, lt.score_heads(local, FIT, teacher_force=True)["locos"].values)
    assert got.meta["revision"] == COMMIT


def test_an_unknown_revision_is_not_an_unknown_model(only_a_revision):
    (only_a_revision / "refs" / "main").write_text(COMMIT)
    with pytest.raises(ValueError, match="org/name has no revision 'step2'"):
        lt.load("org/name", revision="step2")


@pytest.mark.parametrize("adds_bos", [False, True])
def test_the_models_tokenizer_gives_our_positions(checkpoint, adds_bos):
    model = lt.load(checkpoint("llama", adds_bos=adds_bos), device="cpu")
    prompt = FIT[0].prompt
    want = tiny.tokenizer(adds_bos)(prompt, return_offsets_mapping=True)
    assert model.tokenizer(prompt)["input_ids"] == want["input_ids"]
    assert model.to_tokens(prompt)[0].tolist() == want["input_ids"]
    view = lt.attribute(model, FIT[0], teacher_force=True)
    assert view.offsets[: len(want["input_ids"])] == want["offset_mapping"]
    needle = view.to_frame().query("needle")
    assert prompt[needle["start"].min() : needle["end"].max()].strip() == ROME


def test_no_bos_is_invented_for_a_template_that_mentions_one(checkpoint, tmp_path):
    tokenizer = tiny.tokenizer(adds_bos=False)
    tokenizer.bos_token = None
    model = with_tokenizer(checkpoint, tmp_path / "model", tokenizer)
    [trial] = lt.Trials(FIT[:1]).as_chat(model)
    assert trial.prompt.startswith(f"<user>{MILL}")
    assert "".join(lt.attribute(model, trial).tokens).startswith("<user>")


@pytest.mark.parametrize("kind", ["byte-level", "byte fallback"])
def test_the_shown_tokens_add_up_to_the_text(checkpoint, byte_fallback, kind):
    model = byte_fallback
    if kind == "byte-level":
        model = lt.load(checkpoint("llama", adds_bos=False), device="cpu")

    @settings(max_examples=25)
    @given(TEXT, TEXT, st.sampled_from(["麒麟🦊", "é", "a 麟b"]))
    def check(before, after, answer):
        prompt = f"{before}x{after}.\n"
        view = lt.attribute(model, lt.Trial(prompt, "x", answer), max_new_tokens=1)
        assert "".join(view.answer_tokens) == answer
        assert "".join(view.tokens) + view.answer_tokens[-1] == prompt + answer

    check()


def test_a_part_of_a_character_is_named(byte_fallback):
    view = lt.attribute(byte_fallback, lt.Trial("a 麒 b\n", "麒", "麟"), teacher_force=True)
    assert "'麟', part 1 of 3" in view.plot(step=0).layout.title.subtitle.text
    assert view.needle.tolist()[:6] == [False, False, True, True, True, False]


def test_a_token_with_no_embedding_is_named(checkpoint, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([f"<extra{i}>" for i in range(20)])
    model = with_tokenizer(checkpoint, tmp_path / "model", tokenizer)
    with pytest.raises(ValueError, match=r"Trial 0: The token '<extra19>'.*embeddings for 352"):
        lt.score_heads(model, [lt.Trial(f"<extra19> {ROME} So", ROME, "x")])
