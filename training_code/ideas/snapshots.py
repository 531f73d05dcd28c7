"""Any optimizer's state as tensors and JSON.

`state_dict` leaves out a count that is kept as an attribute, and loading one casts every tensor
to its parameter's dtype. Neither would do for an exact resume.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from training_code.errors import SpeedrunError
from training_code.families import State

Parameters = Mapping[str, nn.Parameter]

_KEY = "own_optimizers"
_SEQUENCES = {"list": list, "tuple": tuple, "set": set}


class _NotDataError(SpeedrunError):
    """Such as a function. Outside `state` it is left to the code that builds the optimizer."""


def take(optimizers: Sequence[Optimizer], parameters: Parameters) -> State:
    tensors: dict[str, Tensor] = {}
    names = {id(parameter): name for name, parameter in parameters.items()}
    live = [t for p in parameters.values() for t in (p, p.grad) if t is not None and t.numel()]
    storages = {tensor.untyped_storage().data_ptr() for tensor in live}

    def pack(value: Any) -> Any:
        if value is None or isinstance(value, int | str):
            return value
        if isinstance(value, float):
            return ["float", repr(float(value))]  # JSON has no infinity
        if id(value) in names:
            return ["parameter", names[id(value)]]
        if isinstance(value, Tensor) and value.untyped_storage().data_ptr() not in storages:
            tensors[key := f"{_KEY}.{len(tensors)}"] = value
            return ["tensor", key, value.is_cpu]
        if isinstance(value, dict):
            return ["dict", *map(pack, value.items())]
        if isinstance(value, deque):
            return ["deque", value.maxlen, *map(pack, value)]
        if type(value) in _SEQUENCES.values():
            return [type(value).__name__, *map(pack, value)]
        raise _NotDataError(
            f"An optimizer keeps a {type(value).__name__} in its state, which a checkpoint cannot "
            "hold. Keep numbers and tensors of its own there, in lists and dicts if need be."
        )

    def data_in(table: Mapping[str, Any]) -> dict[str, Any]:
        packed = {}
        for name, value in table.items():
            with suppress(_NotDataError):
                packed[name] = pack(value)
        return packed

    def whole(optimizer: Optimizer) -> dict[str, Any]:
        ours = ("state", "param_groups", "defaults")
        rest = {k: v for k, v in vars(optimizer).items() if k not in ours and "_hooks" not in k}
        return {
            "state": pack(optimizer.state),
            "groups": list(map(data_in, optimizer.param_groups)),
            "attributes": data_in(rest),
            "inner": {name: whole(v) for name, v in rest.items() if isinstance(v, Optimizer)},
        }

    return State(tensors, {_KEY: list(map(whole, optimizers))})


def restore(optimizers: Sequence[Optimizer], parameters: Parameters, state: State) -> None:
    """Into optimizers that have just been built."""
    device = next(iter(parameters.values())).device

    def unpack(packed: Any) -> Any:
        match packed:
            case ["float", text]:
                return float(text)
            case ["parameter", name]:
                return parameters[name]
            case ["tensor", key, is_cpu]:
                # A count stays on the host. After a move from CPUs to GPUs, nothing else may.
                tensor = state.tensors[key]
                return tensor.to("cpu" if is_cpu and not tensor.ndim else device, copy=True)
            case ["dict", *items]:
                return dict(map(unpack, items))
            case ["deque", maxlen, *items]:
                return deque(map(unpack, items), maxlen)
            case [kind, *items]:
                return _SEQUENCES[kind](map(unpack, items))
        return packed

    def whole(optimizer: Optimizer, saved: dict[str, Any]) -> None:
        optimizer.state.update(unpack(saved["state"]))
        tables = vars(optimizer), *optimizer.param_groups
        for table, packed in zip(tables, (saved["attributes"], *saved["groups"]), strict=True):
            for name, value in packed.items():
                if isinstance(table.get(name), dict):  # it may be a defaultdict
                    table[name].update(unpack(value))
                else:
                    table[name] = unpack(value)
        for name, inner in saved["inner"].items():
            whole(getattr(optimizer, name), inner)

    for optimizer, saved in zip(optimizers, state.values[_KEY], strict=True):
        whole(optimizer, saved)
