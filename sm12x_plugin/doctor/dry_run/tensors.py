"""Makes tensors on the `meta` device pass for those on a GPU, and counts their bytes.

Such a tensor has a shape and no values. Where an engine asks for one, it gets that of a healthy
checkpoint: every number is 1, none is NaN, and equal shapes mean equal tensors.
"""

import gc
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _device

_T = torch.Tensor
CARD, HOST, META = torch.device("cuda", 0), torch.device("cpu"), torch.device("meta")
# A tensor in the host's memory is real, unless it has more elements than this.
_MOST_REAL_ELEMENTS = 2**24
# A copy from the card is real, unless it has more than this.
_MOST_INVENTED_ELEMENTS = 2**12
_SET_DATA = _T.data.__set__  # type: ignore[attr-defined]
_FACTORIES = torch.empty, torch.zeros


def place_of(tensor: torch.Tensor) -> torch.device:
    """Return the device that the engine takes a tensor to be on."""
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "place", CARD) if tensor.is_meta else HOST


def _placed(tensor: Any, place: torch.device) -> Any:
    if isinstance(tensor, _T) and place != CARD:
        tensor.untyped_storage().place = place  # type: ignore[attr-defined]
    return tensor


def _as_place(device: Any) -> torch.device:
    kind = "cuda" if isinstance(device, int) else torch.device(device).type
    return {"cuda": CARD, "meta": META}.get(kind, HOST)


def storages(tensors: Iterable[torch.Tensor], place: torch.device = CARD) -> dict[int, int]:
    """Return the bytes of each storage in that place, by its identity. Views share one."""
    with torch._C.DisableTorchFunction():
        found = (tensor.untyped_storage() for tensor in tensors if tensor.is_meta)
        return {
            storage._cdata: storage.nbytes()
            for storage in found
            if getattr(storage, "home", getattr(storage, "place", CARD)) == place
        }


def bytes_in(place: torch.device) -> int:
    """Return the size of all live tensors in that place."""
    while gc.collect():  # Freeing a tensor may leave further cycles without an owner.
        pass
    objects = gc.get_objects()
    # `isinstance` would wake the lazy modules among them.
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, _T)}
    tensors = [each for each in objects if type(each) in kinds]
    return sum(storages(tensors, place).values())


def mapped(tensor: torch.Tensor) -> torch.Tensor:
    """Return a card's view of a tensor that stays in the host's memory."""
    with torch._C.DisableTorchFunction():
        view = tensor if tensor.is_meta else torch.empty_like(tensor, device=META)
        vars(view.untyped_storage()).update(place=CARD, home=HOST)
        return view


def on_the_host(size: int) -> torch.Tensor:
    """Return that many bytes of the host's memory, which are only counted."""
    with torch._C.DisableTorchFunction():
        return _placed(torch.empty(size, dtype=torch.uint8, device=META), HOST)


class OnMeta(TorchFunctionMode):
    """Sends whatever an engine puts on a GPU to `meta`, while it is active."""

    def __init__(self) -> None:
        super().__init__()
        # How often a value has been made up. An error that follows one may be its doing.
        self.inventions = 0
        self._values: dict[Any, Callable[..., Any]] = {
            **dict.fromkeys((torch.equal, _T.equal, torch.allclose, _T.allclose), _yes),
            **dict.fromkeys((_T.__bool__, _T.__contains__), _yes),
            **dict.fromkeys((_T.__int__, _T.__index__), lambda _: 1),
            _T.__float__: lambda _: 1.0,
            _T.item: lambda tensor: 1.0 if tensor.is_floating_point() else 1,
            _T.tolist: lambda tensor: _ones(tensor).tolist(),
            _T.numpy: lambda tensor: _ones(tensor).numpy(),
            torch.unique: _first,
            _T.unique: _first,
        }
        # These ask whether a whole tensor is true.
        self._reductions = {
            **dict.fromkeys((torch.all, _T.all), True),
            **dict.fromkeys((torch.any, _T.any), False),
            **dict.fromkeys((torch.sum, _T.sum, torch.count_nonzero, _T.count_nonzero), 0),
        }
        self._properties: dict[Any, Callable[[torch.Tensor], Any]] = {
            _T.device.__get__: place_of,
            _T.is_cuda.__get__: lambda t: place_of(t) == CARD,  # type: ignore[attr-defined]
            _T.is_cpu.__get__: lambda t: place_of(t) == HOST,  # type: ignore[attr-defined]
            _T.is_meta.__get__: lambda t: place_of(t) == META,  # type: ignore[attr-defined]
            _T.get_device: lambda t: 0 if place_of(t) == CARD else -1,
            _T.is_pinned: lambda t: place_of(t) == HOST,
            _T.pin_memory: lambda t: t,
        }

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in self._properties:
            return self._properties[function](args[0])
        if function in (_T.to, _T.cuda, _T.cpu):
            return self._move(function, args, kwargs)
        if kwargs.get("device") is not None or function in _device._device_constructors():
            return _create(function, args, kwargs)
        if args and isinstance(args[0], _T) and args[0].is_meta:
            if function in self._values:
                self.inventions += 1
                return self._values[function](*args, **kwargs)
            if function in (_T.ne, _T.__ne__) and args[0].numel() == 1:
                self.inventions += 1
                return torch.tensor(False, device=HOST)
            is_whole = len(args) == 1 and not kwargs and args[0].dtype == torch.bool
            if function in self._reductions and is_whole:
                self.inventions += 1
                return torch.tensor(self._reductions[function], device=HOST)
        if function is _T.copy_ and getattr(args[1], "is_meta", False):
            args[1].expand_as(args[0])
            return args[0]
        if function == _SET_DATA and args[0].is_meta and not args[1].is_meta:
            args = args[0], _placed(torch.empty_like(args[1], device=META), HOST)
        if function is _T.__setitem__ and getattr(args[2], "is_meta", False):
            return None
        try:
            return function(*args, **kwargs)
        except NotImplementedError:
            # An engine's own kernel can be left out if it only writes to its arguments.
            overload = getattr(function, "default", function)
            if not hasattr(overload, "_schema") or overload._schema.returns:
                raise
            return None

    def _move(self, function: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor:
        tensor, dtype, device = args[0], None, CARD if function is _T.cuda else HOST
        if function is _T.to:
            options = {name: value for name, value in kwargs.items() if name != "copy"}
            if args[1:] and isinstance(args[1], _T):
                device, dtype = place_of(args[1]), args[1].dtype
            else:
                device, dtype, *_ = torch._C._nn._parse_to(*args[1:], **options)
        here = place_of(tensor)
        place, dtype = here if device is None else _as_place(device), dtype or tensor.dtype
        if place == here and dtype == tensor.dtype and not kwargs.get("copy"):
            return tensor
        if place == HOST and not tensor.is_meta:
            return tensor.to(dtype, copy=True)
        if place == HOST and tensor.numel() <= _MOST_INVENTED_ELEMENTS:
            self.inventions += 1
            return _ones(tensor).to(dtype)
        return _placed(torch.empty_like(tensor, dtype=dtype, device=META), place)


def _create(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    device = kwargs.get("device")
    if device is None:
        is_copy = function in (torch.as_tensor, torch.asarray) and isinstance(args[0], _T)
        device = place_of(args[0]) if is_copy else _device.CURRENT_DEVICE or HOST
    place = _as_place(device)
    options = {name: value for name, value in kwargs.items() if name != "pin_memory"}
    if place != HOST or function in _FACTORIES:
        tensor = function(*args, **options | {"device": META})
        if place != HOST or tensor.numel() > _MOST_REAL_ELEMENTS:
            return _placed(tensor, place)
    return function(*args, **options | {"device": HOST})


def _yes(*args: Any, **kwargs: Any) -> bool:
    return True


def _first(tensor: torch.Tensor, **options: Any) -> torch.Tensor:
    return tensor.flatten()[:1]


def _ones(like: torch.Tensor) -> torch.Tensor:
    if like.numel() > _MOST_REAL_ELEMENTS:
        return torch.ones((), dtype=like.dtype, device=HOST).expand(like.shape)
    return torch.ones(like.shape, dtype=like.dtype, device=HOST)
