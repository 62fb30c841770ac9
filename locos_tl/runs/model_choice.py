"""The model that a command is asked for."""

from dataclasses import dataclass

from locos_tl import defaults
from locos_tl.errors import InputError
from locos_tl.model.loading.load import load
from locos_tl.model.view.protocol import Model
from locos_tl.runs.ranks import ranks


@dataclass(frozen=True)
class ModelChoice:
    model: str | None = None
    revision: str | None = None
    dtype: str | None = None
    device: str | None = None
    device_map: str | None = None

    @property
    def name(self) -> str:
        return self.model or defaults.MODEL

    def recorded(self) -> dict[str, str | None]:
        """Where the model runs changes no result, so a run may resume elsewhere."""
        return {"model": self.name, "revision": self.revision, "dtype": self.dtype}

    def load(self, dtype: str | None = None) -> Model:
        """`dtype` is that of a run which is being resumed."""
        device = self.device
        if group := ranks():
            if self.device_map or device not in (None, group.device.type):
                raise InputError(
                    "The launcher gives each process its device: drop --device and --device-map."
                )
            device = group.device.type
        return load(
            self.name,
            device=device,
            dtype=self.dtype or dtype,
            revision=self.revision,
            device_map=self.device_map,
        )
