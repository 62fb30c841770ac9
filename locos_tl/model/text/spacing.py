"""Whether a space comes between running text and what follows it, as people and models write."""

import regex

# Scripts that are written without spaces between words.
UNSPACED = "".join(
    rf"\p{{scx={script}}}"
    for script in ("Han", "Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Myanmar")
)
_TAKES_NO_SPACE = regex.compile(
    rf"""(?:
      \s
    | [\p{{Ps}}\p{{Pi}}¿¡]                      # an opening bracket or curly quote
    | (?<![^\s\p{{Ps}}]) (?:["'`]+ | \*\*)      # a straight quote at the start of a word
    | (?<!\d\s?) \p{{Sc}}                       # a currency sign before its amount
    | (?<=\s) [@\#]
    | (?<=\S) [/\\]
    | (?<=\w) [\p{{Pd}}=_@]                     # inside a word, as in "twenty-"
    | < \w+ >                                   # an opening tag
    | [{UNSPACED}\uff00-\uffef] \p{{Pf}}?
    ) \Z""",
    regex.VERBOSE,
)
_QUOTE_AFTER_A_KEY = regex.compile(r"""[:=,](["'`])\Z""")  # as in {"name":"
_SIGN = regex.compile(r"\S +[-−]\Z")
_CLINGS = regex.compile(r"[.,;:!?\p{Pe}]+(?!\w)|['’]s\b|\s")


def space_between(text: str, answer: str) -> str:
    """A space, or nothing."""
    line = text[-200:].rpartition("\n")[2]
    if not line or _TAKES_NO_SPACE.search(line) or _CLINGS.match(answer):
        return ""
    if (quote := _QUOTE_AFTER_A_KEY.search(line)) and line.count(quote[1]) % 2:
        return ""
    if _SIGN.search(line) and answer[:1].isdigit():
        return ""
    return " "


def lacks_a_space(text: str, answer: str) -> bool:
    """Whether an answer as written runs into the text before it. Digits may go on with a number."""
    is_one_number = text[-1:].isdigit() and answer[:1].isdigit()
    return bool(space_between(text, answer)) and not is_one_number
