"""Devices: where a model goes, how much memory work may take, TF32, and copies from the host."""

import ctypes
import platform
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, cast

import psutil
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from locos_tl.errors import InputError, ModelError, first_line, warn
from locos_tl.maths.statistics import relative_error, seeded
from locos_tl.model.view.undo import undone

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
WAY_OUT = "use dtype='bfloat16', more GPUs, a smaller model, or device='cpu'"

_PROBE_KEYS = 1300

_CPU_BYTES = 2**28  # more makes a CPU no faster
_SHARE = 24  # of an accelerator's memory
_GLIBC = ctypes.CDLL("libc.so.6") if platform.libc_ver()[0] == "glibc" else None
_WORDS = (
    "out of memory",
    "can't allocate memory",
    "not enough memory",
    "Invalid buffer size",
    "_STATUS_ALLOC_FAILED",  # of cuBLAS, cuDNN and cuSOLVER
)

_BACKENDS: list[Any] = [torch.backends.cuda.matmul, cast(Any, torch.backends.mkldnn).matmul]


class Destination(NamedTuple):
    """Where the user wants a model. `where` is a device, or else a `device_map`."""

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
        """The map with which `from_pretrained` puts each weight straight in its place."""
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
    """Refuse offloaded weights. Beside a GPU, "cpu" means that one is fetched for each pass."""
    places = set(map(str, device_map.values()))
    if "disk" in places or ("cpu" in places and len(places) > 1):
        raise ModelError(
            f"This device_map offloads weights to the host or the disk, where we cannot read them: "
            f"{WAY_OUT}."
        )


def require_unquantised(name: str, config: Any) -> None:
    """Refuse quantised weights. MXFP4 is allowed: it packs only experts, which we never read."""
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
    """Whether the device's attention matches the CPU's. Releases of PyTorch have been silently
    wrong from 1,024 keys on, and on strided inputs.
    """
    noise = torch.randn(3, 1, _PROBE_KEYS, 2, 64, generator=seeded(0))

    def outputs(x: torch.Tensor) -> list[torch.Tensor]:
        q, k, v = x.transpose(2, 3)  # not contiguous, as in a model
        whole = scaled_dot_product_attention(q, k, v, is_causal=True)
        one_query = scaled_dot_product_attention(q[:, :, -1:], k, v)
        return [whole, one_query, (q[:, :, -8:] @ k.mT / 8).softmax(-1) @ v]

    pairs = zip(outputs(noise.to(device)), outputs(noise), strict=True)
    return all(relative_error(got, want) < 1e-3 for got, want in pairs)


def working_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory // _SHARE
    if device.type == "mps":  # which shares the host's
        return psutil.virtual_memory().total // _SHARE
    return _CPU_BYTES


def return_freed_memory() -> None:
    """Ask glibc for the freed pages that it keeps between tensors still in use."""
    if _GLIBC is not None:
        _GLIBC.malloc_trim(0)


def out_of_memory(error: BaseException) -> bool:
    """Whether an error says that memory ran out. Only CUDA has a class for that."""
    if isinstance(error, (MemoryError, torch.OutOfMemoryError)):
        return True
    return isinstance(error, RuntimeError) and any(word in str(error) for word in _WORDS)


@contextmanager
def refusing(explain: Callable[[Exception], str]) -> Iterator[None]:
    """A block in which any failure becomes a `ModelError`, unless memory ran out.

    A model that we do not know can fail anywhere, and its libraries share no class of error.
    """
    try:
        yield
    except Exception as error:
        if out_of_memory(error) or isinstance(error, (ModelError, Warning)):
            raise
        raise ModelError(explain(error)) from error


def products_are_exact() -> bool:
    return all(backend.fp32_precision in ("none", "ieee") for backend in _BACKENDS)


@contextmanager
def exact_products() -> Iterator[None]:
    """A block without TF32, whose rounding would let a check in float32 pass real errors.

    PyTorch has an older setting for it and a newer, and refuses to work while they disagree.
    """
    with ExitStack() as stack:
        if not products_are_exact():
            for backend in _BACKENDS:
                stack.enter_context(
                    undone(partial(setattr, backend, "fp32_precision", backend.fp32_precision))
                )
            stack.enter_context(
                undone(partial(torch.set_float32_matmul_precision, _older_setting()))
            )
            torch.set_float32_matmul_precision("highest")
        yield


def _older_setting() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # only the newer one was set
        return "highest"


class Sent:
    """A tensor that hooks need at every step. It is sent to each device once."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._copies: dict[tuple[torch.device, torch.dtype], Tensor] = {}

    def beside(self, x: Tensor) -> Tensor:
        """The tensor on the device of `x`, and in its dtype if it holds numbers."""
        dtype = x.dtype if self.tensor.is_floating_point() else self.tensor.dtype
        if (x.device, dtype) not in self._copies:
            with torch.inference_mode(False):  # a later pass may want gradients
                self._copies[x.device, dtype] = self.tensor.to(x.device, dtype, copy=True)
        return self._copies[x.device, dtype]


def as_index(positions: Sequence[int]) -> slice | list[int]:
    """A run of positions as a slice, which unlike a list needs no copy."""
    listed = list(positions)
    first = listed[0] if listed else 0
    is_a_run = first >= 0 and listed == list(range(first, first + len(listed)))
    return slice(first, first + len(listed)) if is_a_run else listed
