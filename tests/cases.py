"""Trials and assertions that several test modules use."""

import json
from pathlib import Path

import torch

from locos_tl import Task, Trial
from locos_tl.model.view.hook_points import TokenHook
from locos_tl.model.view.internals import is_hooked

ROOT = Path(__file__).parents[1]
SAMPLES = ROOT / "tests" / "samples"
MILL = "The mill stood by the river. "
ROAD = "The road was quiet. "
ROME = "Noor was born and raised in Rome."
CODE = "The secret code of the vault is marmalade."

# The first needle is far outside a sliding window, and the second reaches into it.
FIT = [
    Trial(f"{MILL}{ROME} {ROAD}Question: What is Noor's native language? It is", ROME, "Italian"),
    Trial(f"{ROAD}{MILL}{ROAD}{CODE} The code is", CODE, "marmalade"),
    Trial(
        f"{MILL}Ada has 7 keys. {ROAD}Bo has 8. Both have:\n",
        ["Ada has 7 keys.", "Bo has 8."],
        "15",
    ),
]
HELD_OUT = [
    Trial(f"{MILL}{ROAD}Ivo lives in Oslo. {ROAD}Ivo speaks", "Ivo lives in Oslo.", "Norwegian"),
    Trial(f"{MILL}{ROAD}{ROAD}The gate is red. The gate is", "The gate is red.", "red"),
    Trial(f"Una flies jets. {MILL}Una is a", "Una flies jets.", "pilot"),
]


def ending(script, answer="Italian", needle=ROME):
    """A trial to which the scripted model gives one of its replies."""
    return Trial(f"{MILL}{needle} {ROAD}{script}:", needle, answer)


def assert_close(got, want, tolerance=1e-4):
    """To a share of the largest value, as scores are compared."""
    got = torch.as_tensor(got).double().cpu()
    want = torch.as_tensor(want).double()
    torch.testing.assert_close(got, want, rtol=0, atol=tolerance * float(want.abs().max()) + 1e-12)


class OnBatches(TokenHook):
    def __init__(self, function):
        super().__init__(function.__name__)
        self.function = function

    def changes(self, places):
        return False

    def __call__(self, x, hook):
        return self.function(x, hook=hook)


def on_batches(name, function):
    """A hook that plants something in a whole batch, which a user's hook is never shown."""
    return name, OnBatches(function)


def hooks_on(model):
    return {name: list(p.fwd_hooks) for name, p in model.hook_dict.items() if is_hooked(p)}


NOLIMA = [
    {
        "id": "01",
        "system_prompt": "Read with care.",
        "task_template": "Text: {haystack}\nAsk: {question}",
        "needle": "{CHAR} lives beside {1}.",
        "questions": {"onehop": "Who has been to {2}?", "twohop": "Who has been to {3}?"},
        "character_set": ["Ada", "Bo"],
        "distractors": {"onehop": "A book on {2} lay there."},
        "tests": {"T1": {"input_args": ["the Louvre", "Paris", "France"]}},
    },
    {
        "id": "02",
        "system_prompt": "",
        "needle": "The vault holds {1}.",
        "questions": {"onehop": "Which metal should {CHAR} expect?"},
        "character_set": ["Cy"],
        "tests": {"T1": {"input_args": ["bullion"], "gold_answers": ["gold", "Au"]}},
    },
]


def write_nolima(folder):
    """The layout of the Hub's data set, with text of our own."""
    for name, text in (
        ("needlesets/needle_set.json", json.dumps(NOLIMA, indent=1)),
        (
            "haystack/rand_shuffle/rand_book_1.txt",
            " ".join(f"Book sentence {i}." for i in range(400)),
        ),
    ):
        (folder / name).parent.mkdir(parents=True)
        (folder / name).write_text(text)
    return folder


def open_report(page, folder):
    """Every figure must draw. Returns how many there are."""
    page.goto(Path(folder, "report.html").absolute().as_uri())
    for fold in page.locator("summary").all():
        fold.click()
    count = page.locator(".plotly-graph-div").count()
    page.wait_for_function(f"document.querySelectorAll('.g-gtitle text.gtitle').length == {count}")
    assert page.locator(".modebar-btn[data-title*='Share']").count() == 0  # it uploads the data
    return count


# Prompts of two lengths, which differ in their middles.
CLEAN_PROMPTS = [f"{MILL}7#7 It is:", f"{ROAD}{ROAD}3?4 So:", f"{MILL}1!2 It is:"]
CORRUPTED_PROMPTS = [f"{MILL}7%7 It is:", f"{ROAD}{ROAD}3&5 So:", f"{MILL}1+2 It is:"]


def task_for(model, rows=(0, 1, 2), **options):
    """A task on which a random model has a positive gap: each answer is the one that gains."""
    clean, corrupted = (
        [prompts[i] for i in rows] for prompts in (CLEAN_PROMPTS, CORRUPTED_PROMPTS)
    )
    letters = list(".,;)]")  # which follow a prompt with no space
    ids = model.tokenizer.convert_tokens_to_ids(letters)
    answers, rivals = [], []
    for prompts in zip(clean, corrupted, strict=True):
        with torch.no_grad():
            a, b = (
                model(torch.tensor([model.tokenizer.encode(x)], device=model.cfg.device))[
                    0, -1, ids
                ]
                for x in prompts
            )
        answers.append(letters[(a - b).argmax()])
        rivals.append(letters[(a - b).argmin()])
    return Task(clean, corrupted, answers, rivals, **options)
