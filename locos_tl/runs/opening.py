"""How every command opens its run: check the folder, load the model, and then claim the folder."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.model.view.identity import describe
from locos_tl.model.view.protocol import Model
from locos_tl.runs.folder import RunFolder, saved_run
from locos_tl.runs.journal import Journal
from locos_tl.runs.output import Output


class Run:
    """A command's folder and its model. Nothing is written before `claimed`.

    Args:
        settings: All that decides the results. A folder with other settings is refused, before the
            model is loaded.
        files: Those that the run will write, which must not be somebody else's.
        defaults: Stand in for settings that were added after the folder's run began.
    """

    def __init__(
        self,
        output: Output,
        load: Callable[..., Model],
        settings: Mapping[str, Any],
        files: Iterable[str],
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        self._settings = dict(settings)
        chooses_dtype = settings.get("dtype", "") is None
        if chooses_dtype:  # a run goes on as it began, on any device
            saved = saved_run(output.folder)
            self._settings["dtype"] = saved.settings.get("dtype") if saved else None
        self._folder = RunFolder(output.folder, self._settings, files, defaults)
        self.saved = self._folder.saved
        self.model = load(self._settings["dtype"]) if chooses_dtype else load()
        self.view = checked_view(self.model)
        self.tokenizer = Tokenizer(self.view)
        self.about = describe(self.view)
        if chooses_dtype:
            self._settings["dtype"] = self.about["dtype"]
        output.show(f"{self.view.name} runs on {self.view.device}, in {self.about['dtype']}.")

    @contextmanager
    def claimed(self, digests: Mapping[str, str] | None = None) -> Iterator[Journal]:
        """`digests` stand for inputs that are known only once the model is."""
        with self._folder.claimed(self.about, digests) as journal:
            yield journal
