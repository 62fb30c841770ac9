"""Tasks: the user's own, the built-in ones, and those of trials."""

import pytest
from cases import FIT

import locos_tl as lt
from locos_tl.data.pair_files import read_pairs
from locos_tl.io.sources import ReadOptions
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.text.tokenizer import Tokenizer


def pairs_of(model, task):
    return task.pairs(Tokenizer(checked_view(model)))


@pytest.mark.parametrize("name", ["ioi", "induction", "inference"])
def test_a_built_in_task_lines_up_and_splits_cleanly(llama, name):
    task = lt.make_task(llama, name, n=10, seed=3)
    encode = llama.tokenizer.encode
    assert [len(encode(x)) for x in task.clean] == [len(encode(x)) for x in task.corrupted]
    assert task.clean == lt.make_task(llama, name, n=10, seed=3).clean != task.corrupted
    assert task.clean != lt.make_task(llama, name, n=10, seed=4).clean
    fit, held_out = task.split()
    assert (len(fit), len(held_out)) == (5, 5)
    assert not set(fit.answer) & set(held_out.answer)
    assert all(pair.rival is not None for pair in pairs_of(llama, task))


def test_the_named_positions_of_ioi_and_induction(llama):
    decode = llama.tokenizer.decode
    task = lt.make_task(llama, "ioi", n=4)
    for pair, answer, rival in zip(pairs_of(llama, task), task.answer, task.rival, strict=True):
        named = {key: decode([pair.clean[i] for i in at]).strip() for key, at in pair.named.items()}
        assert [named[x] for x in ("IO", "S1", "S2")] == [answer[1:], rival[1:], rival[1:]]
        assert pair.named["S1"] < pair.named["S2"]
    task = lt.make_task(llama, "induction", n=2)
    for pair, clean, answer in zip(pairs_of(llama, task), task.clean, task.answer, strict=True):
        named = {key: decode([pair.clean[i] for i in at]).strip() for key, at in pair.named.items()}
        assert (named["cue"], named["next"]) == (clean.split()[-1], answer[1:])


def test_a_task_of_trials_shows_its_corruption(llama):
    task = lt.make_task(llama, FIT[:2])
    for trial, corrupted in zip(FIT, task.corrupted, strict=False):
        before, after = trial.prompt.split(trial.needle)
        assert corrupted.startswith(before.rstrip()) and corrupted.endswith(after)
        assert trial.needle not in corrupted
    assert len(lt.make_task(llama, FIT, n=2)) == 2


def test_the_metric_is_taken_where_the_answers_part(llama):
    [pair] = pairs_of(llama, lt.Task(["a # is"], ["a % is"], [" 12"], [" 13"]))
    decode = llama.tokenizer.decode
    assert decode(pair.clean).endswith("is 1")
    assert (pair.steps, decode(pair.targets), decode(pair.rival)) == (
        [len(pair.clean) - 1],
        "2",
        "3",
    )


def test_a_reversed_pair_stays_with_its_twin():
    task = lt.Task(["a", "c", "b", "e"], ["b", "d", "a", "f"], [" x"] * 4)
    assert [half.clean for half in task.split()] == [["a", "b"], ["c", "e"]]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((["a", "b"], ["c"], [" x", " y"]), {}, "corrupted has 1 item: give one for each of 2"),
        ((["a", "b"], ["c", None], [" x", " y"]), {}, "Pair 1: corrupted must be some text"),
        ((["a", "b"], ["c", "b ### b"], [" x", " y"]), {}, "Pair 1: the clean prompt has 2 tokens"),
        ((["a"], ["a"], [" x"]), {}, "Pair 0: its two prompts are the same"),
        ((["a"], ["c"], [" 1"], [" 12"]), {}, "Pair 0: the answer ' 1' and its rival"),
        ((["a a"], ["c a"], [" x"]), {"positions": {"p": "a"}}, "Pair 0, position 'p': .* 2 times"),
        (
            (["a"], ["c"], [" x"]),
            {"positions": {"p": 9}},
            "Pair 0, position 'p': Position 9 is not among",
        ),
        ((["a"], ["c"], [" x"]), {"positions": {"p": [0, 1]}}, "2 items for 1 pair"),
        ((["a"], ["c"], [" x"]), {"metric": 3}, "must be a function"),
        ((["a"], ["c"], [" x"]), {"metric": "loss"}, "Unknown metric"),
        ((["a"], ["c"]), {}, "needs a metric"),
        ((["a"], ["c"], [[".", ","]], [[",;"]]), {}, "begin with the same token"),
        ((["a"], ["c"], [[]]), {}, "must be some text"),
        ((["a"], ["c"], [" x"]), {"values": {"v": [0, 1]}}, "2 items for 1 pair"),
    ],
)
def test_what_is_refused(llama, arguments, options, message):
    with pytest.raises(ValueError, match=message):
        pairs_of(llama, lt.Task(*arguments, **options))


def test_an_answer_with_no_space_is_named(llama):
    with pytest.warns(UserWarning, match="Pair 0: the answer 'Mary' follows its prompt with no"):
        pairs_of(llama, lt.Task(["# gave it to"], ["% gave it to"], ["Mary"]))


def test_a_cell_that_may_be_padded_is_refused(tmp_path):
    (tmp_path / "pairs.csv").write_text("clean,corrupted,answer\n It is , He is ,so\n")
    with pytest.raises(ValueError, match="line 2: The prompt ends with a space"):
        read_pairs(tmp_path / "pairs.csv", ReadOptions())
