"""Which device a model goes to, in which dtype, and whether it can be used there."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.nn.functional import scaled_dot_product_attention

from locos_tl.errors import InputError, ModelError, first_line, warn
from locos_tl.maths.statistics import relative_error, seeded

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
WAY_OUT = "use dtype='bfloat16', more GPUs, a smaller model, or device='cpu'"

_PROBE_KEYS = 1300


class Destination(NamedTuple):
    """What the user asked for. `where` is a device, or else a `device_map`."""

    where: torch.device | str | Mapping[str, Any]
    dtype: torch.dtype | None

    def dtype_for(self, config: Any) -> torch.dtype:
        """bfloat16 for a checkpoint that was made in it, on a device that is made for it.

        Others, such as Pythia, can have activations that it rounds away.
        """
        if self.dtype is not None:
            return self.dtype
        kind = self.where.type if isinstance(self.where, torch.device) else _fastest_kind()
        if isinstance(self.where, Mapping) and set(map(str, self.where.values())) == {"cpu"}:
            kind = "cpu"
        is_its_own = getattr(config, "dtype", None) == torch.bfloat16
        return torch.bfloat16 if is_its_own and _has_bfloat16(kind) else torch.float32

    def device_map_for(self, kind: Any, config: Any, dtype: torch.dtype) -> Any:
        """For `from_pretrained`, which then puts each weight straight where it belongs."""
        if isinstance(self.where, torch.device):
            return None if self.where.type == "cpu" else {"": self.where}
        if isinstance(self.where, Mapping):
            require_resident(self.where)
        elif _fastest_kind() == "cuda":
            with torch.device("meta"):
                weights = kind.from_config(config).parameters()
            needed = sum(weight.numel() for weight in weights) * dtype.itemsize
            free = sum(torch.cuda.mem_get_info(i)[0] for i in range(torch.cuda.device_count()))
            if needed > free:
                raise ModelError(
                    f"The weights take {needed / 1e9:.3g} GB and the GPUs have {free / 1e9:.3g} GB "
                    f"free, so some would be offloaded, where we cannot read them: {WAY_OUT}."
                )
        return self.where


def destination(device: Any, device_map: Any, dtype: Any) -> Destination:
    precision = DTYPES.get(str(dtype).removeprefix("torch."))
    if dtype is not None and precision is None:
        raise InputError(f"Unsupported dtype {dtype!r}: choose from {', '.join(DTYPES)}.")
    if device is not None and device_map is not None:
        raise InputError("Give a device or a device_map, not both.")
    where = torch.device(best_device(device)) if device_map is None else device_map
    return Destination(where, precision)


def require_resident(device_map: Mapping[str, Any]) -> None:
    """Beside a GPU, "cpu" means that a weight is fetched for each pass, and is nowhere between."""
    places = set(map(str, device_map.values()))
    if "disk" in places or ("cpu" in places and len(places) > 1):
        raise ModelError(
            f"This device_map offloads weights to the host or the disk, where we cannot read them: "
            f"{WAY_OUT}."
        )


def require_unquantised(name: str, config: Any) -> None:
    """MXFP4 packs only the experts, which we never read."""
    settings = getattr(config, "quantization_config", None)
    if settings is None:
        return
    method = dict(settings).get("quant_method", "bitsandbytes")
    if method != "mxfp4":
        raise ModelError(
            f"{name} is quantised ({getattr(method, 'value', method)}), and φ needs each head's "
            "W_O in full: use the checkpoint that it was made from, with dtype='bfloat16'."
        )


def best_device(device: str | torch.device | None) -> str:
    """The device asked for, if it works; or else the fastest that does."""
    chosen = _fastest_kind() if device is None else str(device)
    try:
        probe = torch.zeros(1, device=chosen if device is None else device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"Cannot use the device {chosen!r}: {first_line(error)}") from error
    if probe.is_mps and not _attends_as_the_cpu(probe.device):
        trouble = "This PyTorch gives wrong attention on MPS for long inputs"
        if device is not None:
            raise InputError(f"{trouble}: upgrade it, or use device='cpu'.")
        warn(f"{trouble}, so the CPU is used.")
        return "cpu"
    return str(probe.device)


def _fastest_kind() -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def _has_bfloat16(kind: str) -> bool:
    if kind == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    try:
        return kind == "mps" and bool(torch.ones(1, dtype=torch.bfloat16, device=kind))
    except (TypeError, RuntimeError):  # before macOS 14
        return False


def _attends_as_the_cpu(device: torch.device) -> bool:
    """Releases of PyTorch have been silently wrong from 1,024 keys on, and on strided inputs."""
    noise = torch.randn(3, 1, _PROBE_KEYS, 2, 64, generator=seeded(0))

    def outputs(x: torch.Tensor) -> list[torch.Tensor]:
        q, k, v = x.transpose(2, 3)  # not contiguous, as in a model
        whole = scaled_dot_product_attention(q, k, v, is_causal=True)
        one_query = scaled_dot_product_attention(q[:, :, -1:], k, v)
        return [whole, one_query, (q[:, :, -8:] @ k.mT / 8).softmax(-1) @ v]

    pairs = zip(outputs(noise.to(device)), outputs(noise), strict=True)
    return all(relative_error(got, want) < 1e-3 for got, want in pairs)
