"""Where everything goes in the picture of a circuit's roles. Lengths are pixels, and y points up.

The prompt runs along the bottom, and each box stands above its token. No arrow can pass behind a
box, by two rules: every box has a row of its own, in which arrows run sideways; and between the
columns are gutters with no box, in which arrows run upward.
"""

import textwrap
from collections import defaultdict
from itertools import groupby
from typing import NamedTuple

from locos_tl.heads import Node

LINE = 14  # the height of a line of text
_LETTER = 6.4  # the width of a letter
_GAP = 14  # between rows
_LANE = 9  # between two arrows in a gutter
_MARGIN = 26  # between a box and the nearest lane, for an arrow's head and its label
_AXIS = 46  # the width of the axis of depth
_TEXT_LINES = 3  # of the prompt, under a column

Point = tuple[float, float]


class Size(NamedTuple):
    """How much room a picture takes."""

    width: int  # that it fills, if it needs no more
    box: int  # the width of a box
    heads_a_line: int  # in a box, which has two such lines
    shows_every_word: bool  # also where no box acts or looks


WIDE = Size(880, 138, 3, shows_every_word=True)
NARROW = Size(500, 104, 2, shows_every_word=False)


class Example(NamedTuple):
    """One pair of prompts, with a text and a position's name for each token."""

    clean: list[str]
    corrupted: list[str]
    positions: list[str]
    answer: str
    rival: str


class Box(NamedTuple):
    """Some nodes that act at one position. `share` is what passes through them, in gaps."""

    position: str
    looks_at: str | None
    nodes: list[Node]
    share: float


class Arrow(NamedTuple):
    """The edges from one box to another, by their indices. `inputs` has some of q, k and v."""

    start: int
    end: int
    inputs: str
    share: float


class Diagram(NamedTuple):
    """What is drawn. The boxes are in the order of depth, from the embedding to the logits."""

    example: Example
    boxes: list[Box]
    arrows: list[Arrow]
    left_out: int  # heads, whose roles have no box


class Frame(NamedTuple):
    """A rectangle with some lines of text in it."""

    left: float
    bottom: float
    width: float
    height: float
    lines: list[str]

    @property
    def centre(self) -> Point:
        return self.left + self.width / 2, self.bottom + self.height / 2


class Column(NamedTuple):
    """Some tokens of the prompt. `position` names them if a box acts or looks there."""

    position: str | None
    clean: str
    corrupted: str

    @property
    def words(self) -> list[str]:
        return f"{self.clean} {self.corrupted} {self.position or ''}".split()


class Route(NamedTuple):
    """A line into the box `end`: an arrow, or with no `arrow` the look from a token."""

    points: list[Point]
    end: int
    arrow: Arrow | None


class _Link(NamedTuple):
    start: int | None  # a box, or None for the prompt
    column: int  # in which it starts
    end: int
    arrow: Arrow | None


class Layout:
    """The places of a diagram's parts.

    Attributes:
        boxes: A frame for each box. That of the embedding is its token's.
        tokens: A frame for each column's text.
    """

    def __init__(self, diagram: Diagram, size: Size = WIDE) -> None:
        self.diagram = diagram
        self._size = size
        self.columns = _columns(diagram)
        if not size.shows_every_word:
            self.columns = [x if x.position else Column(None, "…", "…") for x in self.columns]
        named = {column.position: number for number, column in enumerate(self.columns)}
        self._column_of = [named.get(box.position, 0) for box in diagram.boxes]
        self._links = [
            _Link(x.start or None, self._column_of[x.start], x.end, x) for x in diagram.arrows
        ]
        read = {(x.column, x.end) for x in self._links if x.arrow and x.arrow.inputs != "q"}
        for number, box in enumerate(diagram.boxes):
            key = named.get(box.looks_at or box.position, self._column_of[number])
            if key != self._column_of[number] and (key, number) not in read:
                self._links.append(_Link(None, key, number, None))
        self._lanes = self._choose_lanes()
        self._place_the_columns()
        self._place_the_boxes()
        self.routes = [self._route(link) for link in self._links]

    # Which way each link goes

    def _rises_straight(self, link: _Link) -> bool:
        """Whether no box stands in the link's own column, between its start and its end's row."""
        start = link.start or 0
        between = self._column_of[start + 1 : link.end]
        is_from_a_box_beside = link.start and link.column != self._column_of[link.end]
        return start < link.end and link.column not in between and not is_from_a_box_beside

    def _gutter(self, link: _Link) -> int:
        """The gutter in which a link runs upward. Gutter i is on the left of column i."""
        end = self._column_of[link.end]
        if link.start is None:
            return link.column + (link.column <= end)
        return end + (link.column >= end)

    def _choose_lanes(self) -> dict[_Link, int]:
        """A lane for each link that needs one, counted from the left. Links share a lane if they
        have no row in common, and a short link keeps near its end.
        """
        by_gutter: dict[int, list[list[_Link]]] = defaultdict(list)
        for link in sorted(self._links, key=lambda x: len(_rows(x))):
            if not self._rises_straight(link):
                lanes = by_gutter[self._gutter(link)]
                free = [x for x in lanes if all(_rows(y).isdisjoint(_rows(link)) for y in x)]
                if not free:
                    is_left_of_its_end = self._gutter(link) <= self._column_of[link.end]
                    free = [[]]
                    lanes.insert(0 if is_left_of_its_end else len(lanes), free[0])
                free[0].append(link)
        self._lane_counts = [len(by_gutter[number]) for number in range(len(self.columns) + 1)]
        return {x: n for lanes in by_gutter.values() for n, lane in enumerate(lanes) for x in lane}

    # Pixels

    def _place_the_columns(self) -> None:
        gutters = [_LANE * (n - 1) + 2 * _MARGIN if n else 2 for n in self._lane_counts]
        wanted = [_LETTER * max(len(x.clean), *map(len, x.words)) + 8 for x in self.columns]
        least = [_LETTER * min(12, max(map(len, x.words))) + 8 for x in self.columns]
        for number in self._column_of[1:]:
            wanted[number] = least[number] = self._size.box
        spare = max(0, self._size.width - _AXIS - sum(gutters) - sum(least))
        lacking = sum(wanted) - sum(least)

        self.tokens: list[Frame] = []
        self._gutter_starts: list[float] = []
        left = _AXIS + max(0, spare - lacking) / 2
        for column, gutter, low, high in zip(self.columns, gutters, least, wanted, strict=False):
            width = low + (high - low) * min(1, spare / (lacking or 1))
            lines = wrapped(column.clean, width)
            if column.corrupted != column.clean:
                lines += wrapped(f"→ {column.corrupted}", width + 2 * _LETTER)
            height = LINE * len(lines) + 6
            self._gutter_starts.append(left)
            self.tokens.append(Frame(left + gutter, -height, width, height, lines))
            left += gutter + width
        self._gutter_starts.append(left)
        self.width = max(self._size.width, left + gutters[-1])

    def _place_the_boxes(self) -> None:
        self.boxes = [self.tokens[self._column_of[0]]]
        self._from_below = [x for x in self._lanes if x.start is None]
        bottom = 2 * _GAP + _LANE * len(self._from_below)
        for number, box in list(enumerate(self.diagram.boxes))[1:]:
            lines = _lines(box, self.diagram.example, self._size)
            ports = max(len(self._links_at(number, side)) for side in (-1, 1))
            height = max(LINE * len(lines) + 10, LINE * ports)
            left = self.tokens[self._column_of[number]].left
            self.boxes.append(Frame(left, bottom, self._size.box, height, lines))
            bottom += height + _GAP + 6
        self.height = bottom

    def _links_at(self, box: int, side: int) -> list[_Link]:
        """The links that meet a box on one side, from the lowest up. Those that come in are low."""
        own = [x for x in self._links if box in (x.start, x.end) and self._side(box, x) == side]
        return sorted(own, key=lambda x: (box == x.start, -(x.start or 0), -x.end, -x.column))

    def _side(self, box: int, link: _Link) -> int:
        """The side on which a link meets a box: −1 is left, 1 right, and 0 its top or bottom."""
        column = self._column_of[box]
        if self._rises_straight(link):
            return (link.column > column) - (link.column < column)
        return 1 if self._gutter(link) > column else -1

    def _at(self, box: int, link: _Link) -> Point:
        frame, side = self.boxes[box], self._side(box, link)
        if not side:
            return frame.centre[0], frame.bottom + frame.height * (box == link.start)
        links = self._links_at(box, side)
        height = frame.height * (links.index(link) + 0.5) / len(links)
        return frame.centre[0] + side * frame.width / 2, frame.bottom + height

    def _route(self, link: _Link) -> Route:
        end = self._at(link.end, link)
        if link.start is None:
            beside = self._from_below.index(link) + 1 if link in self._from_below else 0
            start = self.tokens[link.column].centre[0] + 6 * beside, 0.0
        else:
            start = self._at(link.start, link)

        if self._rises_straight(link):
            corners = [(start[0], end[1])] if start[0] != end[0] else []
        else:
            lane = self._gutter_starts[self._gutter(link)] + _MARGIN + _LANE * self._lanes[link]
            corners = [(lane, start[1]), (lane, end[1])]
            if link.start is None:
                level = _LANE * (len(self._from_below) - self._from_below.index(link))
                corners[:1] = [(start[0], level), (lane, level)]
        return Route([start, *corners, end], link.end, link.arrow)


def _rows(link: _Link) -> set[int]:
    low, high = sorted([link.start or 0, link.end])
    return set(range(low, high + 1))


def _columns(diagram: Diagram) -> list[Column]:
    """The prompt in columns: one for each position that matters, and one for the text between."""
    example = diagram.example
    wanted = {x.position for x in diagram.boxes} | {x.looks_at for x in diagram.boxes}
    runs = [(name, len(list(run))) for name, run in groupby(example.positions)]
    last_run = {name: number for number, (name, _) in enumerate(runs)}
    acted_at = {box.position for box in diagram.boxes}
    names: list[str | None] = []
    for number, (name, length) in enumerate(runs):
        is_one_place = [other for other, _ in runs].count(name) == 1
        is_shown = (
            name in wanted and last_run[name] == number and (is_one_place or name in acted_at)
        )
        names += [name if is_shown else None] * length
    columns = []
    for position, tokens in groupby(range(len(names)), names.__getitem__):
        own = list(tokens)
        clean, corrupted = ("".join(x[at] for at in own) for x in example[:2])
        columns.append(
            Column(position, *(x.replace("\n", "↵").strip() or "␣" for x in (clean, corrupted)))
        )
    return columns


def wrapped(text: str, width: float) -> list[str]:
    """A text in lines of that width. The middle of a long one is left out."""
    letters = max(3, round((width - 8) / _LETTER))
    lines = textwrap.wrap(text, letters)
    return lines if len(lines) <= _TEXT_LINES else [lines[0], "…", lines[-1]]


def _lines(box: Box, example: Example, size: Size) -> list[str]:
    """A box's text. The first line is its heading."""

    def shortened(text: str) -> str:
        letters = int(size.box / _LETTER)
        return text if len(text) <= letters else text[: letters - 1] + "…"

    kind = box.nodes[0].kind
    if kind == "logits":
        answers = [example.answer, example.rival and f"over {example.rival}"]
        return ["logits", *(shortened(text) for text in answers if text)]
    if kind != "head":
        return wrapped(f"{kind} {spans([node.layer for node in box.nodes])}", size.box)
    names = [str(node) for node in box.nodes]
    count = size.heads_a_line
    if len(names) > 2 * count:
        names[2 * count - 1 :] = [f"+{len(names) - 2 * count + 1}"]
    heading = f"looks at {'itself' if box.looks_at == box.position else box.looks_at}"
    return [shortened(heading), *filter(None, map(" ".join, [names[:count], names[count:]]))]


def spans(numbers: list[int]) -> str:
    """Ascending numbers in short, as `0, 2–4`."""
    runs = [[x for _, x in run] for _, run in groupby(enumerate(numbers), lambda x: x[1] - x[0])]
    return ", ".join(f"{run[0]}–{run[-1]}" if run[1:] else str(run[0]) for run in runs)
