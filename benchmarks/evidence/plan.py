"""What is asked, and how it is decided. All of it was fixed before any study ran."""

from typing import NamedTuple

from locos_tl.curves.design import Estimate


class Subject(NamedTuple):
    name: str
    checkpoint: str
    k: int = 0  # about 2% of its heads. Twice as many is the paper's share


SMALL = Subject("SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct", 5)
MEDIUM = Subject("SmolLM2-360M", "HuggingFaceTB/SmolLM2-360M-Instruct", 10)
GRANITE = Subject("Granite-350M", "ibm-granite/granite-4.0-350m", 10)
PYTHIA_70 = Subject("Pythia-70M", "EleutherAI/pythia-70m")
PYTHIA_160 = Subject("Pythia-160M", "EleutherAI/pythia-160m")

SEED = 1  # a pilot on the everyday relations had seed 0
RANKINGS = ["locos", "attention", "wu"]
CALIBRATION = 32  # scoring prompts that give the mean query

# Of each set of relations
LENGTH = 64  # tokens
HELD_OUT = 200
SCORED = 100
CHECKED = 100  # held-out trials that are also asked literally, and from memory
TRACED = 16  # held-out trials on which every head's total effect is taken
FAMILIES = {
    "places": [
        "city in country",
        "country capital city",
        "country currency",
        "country language",
        "food from country",
        "landmark in country",
    ],
    "words": ["adjective antonym", "verb past tense"],
    "things": ["fruit outside color", "object superclass", "task done by tool", "work location"],
    "people and products": [
        "person lead singer of band",
        "person plays instrument",
        "plays pro sport",
        "product by company",
        "superhero person",
    ],
}

# Of both sets of relations together, in a haystack of prose and beside a rival needle. The paper's
# share of the heads is ablated, and each question is decided in nats, with accuracy beside it:
#   1. At each length, do LOCOS's heads matter more than attention's, and than random ones?
#   2. Are the heads of short prompts those of long ones? They are if, at the longest length that is
#      ablated, they do at least SAME_DAMAGE of the damage that the long prompts' own heads do.
#   3. How much of the damage is retrieval? That is the share of it which is left when the heads
#      only lose the needle. It is "mostly retrieval" above a half.
#   4. Does the ablation harm BABILong or MuSiQue? It is asked if the accuracy is CAN_DO_IT or more.
PROSE = "pride_and_prejudice.txt"
ABLATED_AT = {SMALL: (64, 512, 2048), MEDIUM: (64, 1024)}  # tokens
ALSO_SCORED_AT = {SMALL: (8000,), MEDIUM: ()}  # which leaves room for a reply in 8,192
HELD_OUT_LONG = {SMALL: 160, MEDIUM: 104}
SCORED_LONG = 48  # with the answer forced, so that every length is scored on the same facts
CALIBRATION_LONG = 16
SAME_DAMAGE = 0.8
BABILONG = "babilong_0k_qa2.jsonl"

# Of XQuAD
QUESTIONS = 240  # half of them are held out
QUESTIONS_SCORED = 60
CHAT_REPLY = 24  # tokens, as a chat model answers in a sentence
CAN_DO_IT = 0.25  # the accuracy on German passages below which nothing is ablated

RAGTRUTH_SOURCES = 50  # of the other sets for transport, all rows are read

HARMLESS = -0.10  # a change of accuracy that is no worse than this is no harm
WEAKEST_DETECTION = 0.62  # the least LC-AUROC that the transport paper reports


def below(found: Estimate, bound: float) -> str:
    """The verdict on a claim that a value is below the bound."""
    if found.high < bound:
        return "Held"
    return "Failed" if found.low > bound else "Open"


def above(found: Estimate, bound: float) -> str:
    return below(Estimate(-found.mean, -found.high, -found.low), -bound)


def detects(found: Estimate) -> str:
    """Better than chance, or else clearly worse than all that the paper reports."""
    if found.low > 0.5:
        return "Held"
    return "Failed" if found.high < WEAKEST_DETECTION else "Open"
