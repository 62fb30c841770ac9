"""The explorer's widget. It puts a `Session` into traits for the page, and takes its requests.

The page has one request under way at a time. A request holds all that the user has changed since
the last one, and lets the session take one step.
"""

import threading
from base64 import b64encode
from collections.abc import Callable
from functools import cache, lru_cache, partial
from html import escape
from importlib.resources import files
from typing import Any

import anywidget
import numpy as np
import traitlets
from IPython import get_ipython
from IPython.display import display

from locos_tl.circuits.roles import Roles
from locos_tl.circuits.selection import Selection
from locos_tl.data.task import Task, in_brief
from locos_tl.data.trial import needle_text
from locos_tl.errors import InputError, ModelError, excerpt, whole_number
from locos_tl.explorer import pictures, typed
from locos_tl.explorer.case import Edges
from locos_tl.explorer.code import code_of
from locos_tl.explorer.session import Colours, Session
from locos_tl.io.display import model_name
from locos_tl.model.view.undo import borrowed

# JupyterLab may deliver a request on another thread while a cell runs. The two must take turns,
# or the cell's own calls of the model would run under our hooks.
_cell_is_running = threading.Event()
_turn = threading.Lock()


@cache
def _watch_the_cells() -> None:
    def before(*_: Any) -> None:
        with _turn:
            _cell_is_running.set()

    if shell := get_ipython():
        _cell_is_running.set()
        shell.events.register("pre_run_cell", before)
        shell.events.register("post_run_cell", lambda *_: _cell_is_running.clear())


def _own_file(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


class ExplorerWidget(anywidget.AnyWidget):
    _esm = f"const PAGE = `{_own_file('widget.html')}`;\n{_own_file('widget.js')}"
    _css = _own_file("widget.css")
    scene = traitlets.Dict().tag(sync=True)  # the open pair
    maps = traitlets.Dict().tag(sync=True)
    detail = traitlets.Dict().tag(sync=True)  # of the chosen node
    outcome = traitlets.Dict().tag(sync=True)  # of taking some out
    code = traitlets.Unicode().tag(sync=True)
    status = traitlets.Dict().tag(sync=True)  # the step that comes next
    picture = traitlets.Dict().tag(sync=True)  # the output that a saved notebook shows

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self._pictures: list[Any] = []
        self._role_map = lru_cache(1)(lambda x: pictures.role_map(Roles(x).diagram()))
        self._head_map: tuple[Any, str] = (self, "")
        self.publish()
        self.on_msg(self._on_request)
        _watch_the_cells()

    # From the session to the page

    def publish(self) -> None:
        """Show all that is known for the present choices."""
        if self.comm is None:  # it was closed
            return
        session = self.session
        step = session.next_step()
        with self.hold_sync():
            self.scene, self.maps = self._scene(), self._maps()
            self.detail, self.outcome = self._detail(), self._outcome()
            self.code = code_of(session)
            doing = step and session.steps()[step].doing
            self.status = {"doing": doing, "done": step and session.share_done(step)}
        if self._pictures and (picture := self._picture()) != self.picture:
            self.picture = picture
            for handle in self._pictures:
                handle.update(picture, raw=True)

    def _results(self, *names: str) -> dict[str, Any]:
        """The results that those steps have, and the message of any `error` among them."""
        known = {name: self.session.known(name) for name in names}
        errors = [str(x) for x in known.values() if isinstance(x, Exception)]
        found = {name: x for name, x in known.items() if not isinstance(x, Exception)}
        return found | {"error": next(iter(errors), "")}

    def _scene(self) -> dict[str, Any]:
        session, case = self.session, self.session.case
        given, [item] = session.given, case.task.items
        if isinstance(given, Task):
            names = [excerpt(prompt) for prompt in given.clean]
        else:
            names = [excerpt(needle_text(trial)) for trial in given]
        return {
            "id": self.model_id,
            "model": model_name(session.about),
            "names": names,
            "index": None if session.is_own else session.index,
            "tokens": case.texts,
            "positions": [case.positions.names[number] for number in case.positions.numbers[0]],
            "needle": case.pair.named["needle"] if case.is_a_trial else [],
            "answer": in_brief(item.answer or case.trial.answers[0]),
            "rival": in_brief(item.rival),
            "metric": case.task.metric_in_words,
            "is_a_trial": case.is_a_trial,
            "fields": typed.fields_of(case),
        }

    def _maps(self) -> dict[str, Any]:
        session = self.session
        found = self._results("colours", "circuit")
        colours, circuit = found.get("colours"), found.get("circuit")
        if colours is not self._head_map[0]:
            blank = np.full((session.shape[0], session.shape[1] + 1), np.nan)
            values, caption = colours or Colours(blank, "")
            self._head_map = colours, pictures.head_map(values, session.parts, caption)
        roles = self._role_map(circuit) if isinstance(circuit, Selection) else ""
        return {
            "heads": self._head_map[1],
            "roles": roles,
            "has_a_task": session.task is not None,
            "data": circuit.meta["data"] if circuit else "",
            "error": found["error"],
        }

    def _detail(self) -> dict[str, Any]:
        session, node = self.session, self.session.node
        if node is None:
            return {}
        found = self._results("edges", "look", "why")
        detail = {"name": str(node), "kind": node.kind, "token": session.shown_token()}
        if isinstance(edges := found.pop("edges", None), Edges):
            detail |= {"acts_at": edges.acts_at(node), "reads": edges.into(node)}
            detail["feeds"] = edges.out_of(node)
        return detail | found

    def _outcome(self) -> dict[str, Any]:
        found = self._results("probability", "gap", "reply")
        return found | {"out": [str(part) for part in self.session.out]}

    # From the page to the session

    def _on_request(self, widget: Any, request: dict[str, Any], buffers: Any) -> None:
        reply: dict[str, Any] = {"id": request.get("id"), "errors": {}}
        with _turn:
            if _cell_is_running.is_set() and threading.current_thread() != threading.main_thread():
                self.send(reply | {"wait": True})
                return
            changes = request.get("changes", {})
            for name, value in changes.items():
                reply["errors"][name] = self._tried(partial(self._change, name, value))
            if not changes and (step := self.session.next_step()):
                self.session.take_step(step)
            reply["errors"]["page"] = self._tried(self.publish)
            self.send(reply)

    def _tried(self, action: Callable[[], None]) -> dict[str, Any] | None:
        """Do something, and describe any error for the page."""
        try:
            action()
        except typed.UnequalPrompts as error:
            return {"text": str(error), "tokens": error.tokens}
        except (InputError, ModelError) as error:
            return {"text": str(error)}
        except Exception as error:
            return {"text": f"That failed with {type(error).__name__}: {error}"}
        return None

    def _change(self, name: str, value: Any) -> None:
        session = self.session
        with borrowed(session.model):
            runner = session.runner()
            if name == "index":
                session.open(runner, whole_number("index", value, maximum=len(session.given) - 1))
            elif name == "pair":
                if (task := typed.pair(runner, session.case, value)) is not session.case.task:
                    session.open(runner, task)
                    session.node, session.out = None, []
            elif name == "trial":
                session.open(runner, typed.trial(session.case.trial, **value))
            elif name == "node":
                session.choose(runner, value)
            elif name == "token":
                session.token = whole_number("token", value, 0, len(session.case.pair.clean) - 1)
            else:
                session.out = runner.view.checked_parts(value)

    # A picture, for wherever the notebook is read without its kernel

    def _picture(self) -> dict[str, str]:
        session = self.session
        svg = pictures.marked(self.maps["roles"] or self.maps["heads"], session.node, session.out)
        source = f"data:image/svg+xml;base64,{b64encode(svg.encode()).decode()}"
        caption = session.sentence()
        html = (
            f'<div class="locos-picture-{self.model_id} tex2jax_ignore mathjax_ignore">'
            f'<img alt="The map of heads" src="{source}"><p>{escape(caption)}</p></div>'
        )
        return {"text/html": html, "image/svg+xml": svg, "text/plain": caption}

    def show(self) -> None:
        """Display the widget, and then its picture, which the live widget hides and keeps fresh."""
        live, _ = self._repr_mimebundle_() or ({}, {})
        display(live | {"text/plain": ""}, raw=True)
        if self.session.known("colours") is None:
            self.session.take_step("colours")
            self.publish()
        self._pictures += filter(None, [display(self._picture(), raw=True, display_id=True)])
