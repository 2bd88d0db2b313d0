"""Watching torch code run on one sample, to learn what it computes.

Every element that comes from the input or the weights carries a tag: the number of the value that made
it, and its place there. Tags are kept by storage, so views and writes in place need no care of their
own, and an operator that only moves elements is applied to the tags and leaves no step.
"""

import inspect
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

from bulwarq.arguments.states import check_norms
from bulwarq.arguments.tensors import check_finite
from bulwarq.backends.base import OutcomeReader, StandIn
from bulwarq.circuits import Circuit
from bulwarq.circuits.outcomes import Observables
from bulwarq.errors import UnsupportedError
from bulwarq.program.listing import CONSTANTS, FIRST_STEP, INPUT, WEIGHTS
from bulwarq.program.operations import CIRCUIT, LINEAR, is_affine, is_pointwise, is_storable, short_name
from bulwarq.torch_internals import OperatorMode, aten_operator, is_mutable, parameters_of

PLACE_BITS = 32  # a tag is value << PLACE_BITS | place

_MOVES = {
    *("cat", "stack", "clone", "copy", "_to_copy", "repeat", "flip", "roll", "constant_pad_nd"),
    *("index", "index_select", "index_put", "gather", "im2col", "index_copy", "fill"),
    *(f"{kind}_pad{n}d" for kind in ("reflection", "replication") for n in (1, 2, 3)),
    *("upsample_nearest1d", "upsample_nearest3d", *(f"_upsample_nearest_exact{n}d" for n in (1, 2, 3))),
}
_MOVED = {"self", "tensors", "src", "source", "values"}  # the arguments that hold what moves
_SHAPE_ONLY = {
    *("zeros_like", "ones_like", "empty_like", "full_like", "rand_like", "randn_like", "zero"),
    *("new_zeros", "new_ones", "new_empty", "new_full", "new_empty_strided"),
}
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
_LAYOUT = {"dtype", "device", "layout", "memory_format", "pin_memory"}
# These pass for views, but their elements are not those that the storage held.
_REINTERPRETING = {"view.dtype", "_neg_view.default", "resize_.default", "resize_as_.default"}
LIBRARY_FOLDERS = (*map(sysconfig.get_path, ("stdlib", "purelib")), str(Path(__file__).parents[1]))
_BY_VALUE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@dataclass
class Call:
    """A recorded step. Each operand is a tensor of tags, with the type that its elements had."""

    operation: str
    operands: dict[str, tuple[Tensor, torch.dtype]]
    size: int
    options: dict[str, Any] = field(default_factory=dict)
    output: int | None = None


class Tracer(StandIn, OutcomeReader):
    """Collects the calls that lead from a sample and weights to a result. It also stands in as a backend."""

    read_outs = frozenset(  # the methods by which a value leaves torch
        {"numpy", "__array__", "__dlpack__", "__reduce_ex__", "data_ptr", "tolist", "item"}
        | {"__float__", "__int__", "__bool__", "__index__", "__complex__", "apply_", "map_", "map2_"}
    )

    def __init__(self, sample: Tensor, weights: dict[str, Tensor]) -> None:
        self.n_inputs, self.weights = sample.numel(), weights
        self.calls: list[Call] = []
        self.runs: dict[tuple[Circuit, Observables], int] = {}
        self.constants: list[Tensor] = []
        self._n_constants = 0
        self._storages: dict[int, tuple[Tensor, Tensor]] = {}  # the tensor keeps its address from reuse
        self._complex: set[int] = set()  # storages that lost their tags by way of complex numbers
        self._refusal: Exception | None = None
        self._culprit: tuple[str, str] | None = None
        self.fixed_inputs: set[int] = set()  # features that the source would refuse to see moved
        self._write(sample, _fresh(INPUT, sample))
        offset = 0
        for weight in weights.values():
            self._write(weight, _fresh(WEIGHTS, weight) + offset)
            offset += weight.numel()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Record the torch calls that this thread makes inside the block."""
        try:
            with torch.no_grad(), _Functions(self), OperatorMode(self.apply):
                yield
        finally:
            if self._refusal:  # even if the watched code caught it, or failed for want of the value
                raise self._refusal

    def first_of(self, *ways: Callable[[], Any]) -> Any:
        """Return the result of the first way that can be traced. If none can, raise the first's error."""
        errors = []
        for way in ways:
            try:
                result = way()
                if not self._refusal:
                    return result
                errors.append(self._refusal)
            except Exception as error:
                errors.append(self._refusal or error)
            self._refusal = None
        raise errors[0]

    def answer(
        self, circuit: Circuit, angles: Tensor, observables: Observables, state: Any, **options: int
    ) -> Tensor:
        """Record a circuit. Nothing is simulated, since no recording may depend on values."""
        operands = {"angles": angles} if state is None else {"angles": angles, "state": state}
        run = self.runs.setdefault((circuit, observables), len(self.runs))
        result = angles.new_zeros(len(angles), len(observables))
        self._add(CIRCUIT, self._operands(operands), {"run": run, **options}, result)
        return result

    def follows(self, thing: Any) -> bool:
        """Say whether `thing` is, or is a list that holds, a tensor made from the input or the weights."""
        if isinstance(thing, list | tuple):
            return any(map(self.follows, thing))
        return isinstance(thing, Tensor) and not thing.is_sparse and _address(thing) in self._storages

    def tags(self, tensor: Tensor) -> Tensor:
        """Return the tag of each element. Those of a tensor that is not followed become constants."""
        self.check_real([tensor])
        if self.follows(tensor):
            return self._view(tensor).clone()
        tags = _fresh(CONSTANTS, tensor) + self._n_constants
        self.constants.append(tensor.detach().to("cpu", torch.float64, copy=True).flatten())
        self._n_constants += tensor.numel()
        return tags

    def refuse(self, problem: str, advice: str = "") -> NoReturn:
        """Stop, since the model does something that cannot be followed."""
        self._refusal = self._refusal or self.error(problem, advice)
        raise self._refusal

    def error(self, problem: str, advice: str) -> Exception:
        """Word a refusal, naming the line of the user's code and the library's operation that it called."""
        culprit, line = self._culprit or (_called_library(), "")
        inside = f", in {culprit}" if culprit else ""
        return UnsupportedError(
            f"Cannot import this model{line or users_line()}. It {problem}{inside}. {advice}."
        )

    @contextmanager
    def blaming(self, operation: str, line: str = "") -> Iterator[None]:
        """Name `operation` in any refusal inside the block, unless an enclosing block names another."""
        before, self._culprit = self._culprit, self._culprit or (operation, line)
        try:
            yield
        finally:
            self._culprit = before

    def refuse_reading(self, name: str) -> NoReturn:
        problem = "reads out a value that comes from the input or the weights"
        if self._culprit or _called_library():
            self.refuse(problem, "That is the library's own code, so build the step from other operations")
        branches = name in ("__bool__", "index", "index_put", "an index")
        self.refuse(
            f"{problem} (through {name})",
            "The circuit's structure or angles may then depend on the data in a way that cannot be followed. "
            + ("Use torch.where or np.where to choose values" if branches else "Keep to array arithmetic"),
        )

    def check_real(self, tensors: Any) -> None:
        """Refuse a result of complex arithmetic."""
        if self._is_complex(tensors):
            self.refuse("computes with complex tensors", "Keep its classical part real")

    def fix_inputs(self, tensor: Tensor) -> None:
        """Note that the source takes only some values here, and so in any feature that this rescales."""
        tags = self.tags(tensor).flatten().tolist()
        while tags:
            value, place = divmod(tags.pop(), 1 << PLACE_BITS)
            if value == INPUT:
                self.fixed_inputs.add(place)
            elif value >= FIRST_STEP and is_pointwise((call := self.calls[value - FIRST_STEP]).operation):
                read = {name: int(operand[place]) for name, (operand, _) in call.operands.items()}
                varying = {name: tag for name, tag in read.items() if tag >> PLACE_BITS != CONSTANTS}
                if len(varying) == 1 and is_affine(call.operation, {*varying}, call.options):
                    tags += varying.values()

    def apply(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run one ATen operator, and record it if it touches anything followed."""
        name, _, overload = func.__name__.partition(".")
        if func.__name__ in _REINTERPRETING and self.follows(args):
            self.refuse_reading(func.__name__)
        aliases = func.is_view or torch.Tag.inplace_view in func.tags or name in _UNDECLARED_VIEWS
        if aliases or name in _SHAPE_ONLY or not self.follows([args, *kwargs.values()]):
            if torch.Tag.nondeterministic_seeded in func.tags and not kwargs.get("generator"):
                self.refuse(  # one draw would be kept for good, and the check may not notice a mild one
                    f"is random even in eval mode (through {name})", "Draw only when self.training is set"
                )
            return func(*args, **kwargs)
        if func.namespace != "aten":
            self.refuse(f"calls {func}", "Use torch's own operators")
        args = [arg.to_dense() if isinstance(arg, Tensor) and arg.is_sparse else arg for arg in args]
        if self._is_complex([args, *kwargs.values()]):
            return self._lose(func(*args, **kwargs))
        if is_mutable(func):
            pure = aten_operator(f"{name.removesuffix('_')}.{overload}") if name.endswith("_") else None
            if pure is None:
                self.refuse(f"writes into a tensor through {func.__name__}", "Assign the result instead")
            self._write(args[0], self._converted(self.apply(pure, args, kwargs), args[0].dtype))
            return func(*args, **kwargs)
        declared = parameters_of(func)
        named = dict(zip(declared, args, strict=False)) | kwargs
        result = func(*args, **kwargs)
        if self._is_complex(result):
            return self._lose(result)
        steering = [value for key, value in named.items() if key not in _MOVED and name != "fill"]
        if name in _MOVES and not named.get("accumulate") and not self.follows(steering):
            self._write(result, self._moved(name, func, named, result))
        elif _BY_VALUE & set(func.tags) or self.follows(named.get("indices")):
            self.refuse_reading(name)
        else:
            for (
                key,
                kind,
            ) in declared.items():  # as constants, numbers do not keep calls from merging
                if kind == "Tensor" and isinstance(named.get(key), int | float):
                    named[key] = torch.tensor(named[key], dtype=torch.float64)
            self._record(func.__name__, named, result)
        return result

    def _is_complex(self, thing: Any) -> bool:
        if isinstance(thing, list | tuple):
            return any(map(self._is_complex, thing))
        return isinstance(thing, Tensor) and (thing.is_complex() or _address(thing) in self._complex)

    def _lose(self, result: Any) -> Any:
        """Refuse complex arithmetic only if its result is used. PennyLane does some that never is."""
        for tensor in result if isinstance(result, list | tuple) else [result]:
            if not isinstance(tensor, Tensor):
                self.refuse_reading("a complex number")
            if tensor.numel():
                self._complex.add(_address(tensor))
                self._storages[_address(tensor)] = tensor, torch.empty(0)
        return result

    def _moved(self, name: str, func: Any, named: dict[str, Any], result: Tensor) -> Tensor:
        if name in ("clone", "copy", "_to_copy"):
            return self._converted(named.get("src", named["self"]), result.dtype).expand(result.shape)
        if name == "fill":
            value = named["value"]
            value = value if isinstance(value, Tensor) else torch.tensor(value, dtype=result.dtype)
            return self._converted(value, result.dtype).expand(result.shape)
        # Tags are exact in float64, which every operator takes. Zero is left to mean padding.
        moved = {key: self._as_floats(value) if key in _MOVED else value for key, value in named.items()}
        filler = self.tags(torch.tensor(moved.pop("value", 0), dtype=torch.float64))
        tags = func(**moved).long().cpu()
        return torch.where(tags == 0, filler, tags - 1)

    def _as_floats(self, thing: Any) -> Any:
        if isinstance(thing, Tensor):
            return (self.tags(thing) + 1).to(thing.device, torch.float64)
        return [self._as_floats(tensor) for tensor in thing]

    def _converted(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the tags of `tensor` in another type. A model has one precision, so most casts are free."""
        if dtype == torch.bool != tensor.dtype:
            tensor = self.apply(aten_operator("ne.Scalar"), (tensor, 0), {})
        elif tensor.is_floating_point() and not dtype.is_floating_point:
            tensor = self.apply(aten_operator("trunc.default"), (tensor,), {})
        return self.tags(tensor)

    def _record(self, operation: str, named: dict[str, Any], result: Any) -> None:
        if operation in ("mm.default", "addmm.default") and not {"alpha", "beta"} & set(named):
            # As a linear layer it reads its weights in their stored order, and takes a batch as it is.
            bias = {"bias": named["self"]} if "mat1" in named else {}
            named = {"input": named.get("mat1", named["self"]), "weight": named["mat2"].T, **bias}
            operation = LINEAR
        tensors = {key: value for key, value in named.items() if isinstance(value, Tensor)}
        options = {key: value for key, value in named.items() if key not in tensors and key not in _LAYOUT}
        if self.follows(list(options.values())):
            self.refuse(f"passes a list of tensors to {operation}", "That cannot be run on a batch")
        options = {key: tuple(value) if isinstance(value, list) else value for key, value in options.items()}
        if is_storable(short_name(operation), {*tensors, *options}):
            operation = short_name(operation)
        operands = self._operands(tensors)
        if is_pointwise(operation) and isinstance(result, Tensor):
            operands = {key: (tags.expand(result.shape).flatten(), t) for key, (tags, t) in operands.items()}
        for output, tensor in [(None, result)] if isinstance(result, Tensor) else enumerate(result):
            self._add(operation, operands, options, tensor, output)

    def _operands(self, tensors: dict[str, Tensor]) -> dict[str, tuple[Tensor, torch.dtype]]:
        return {key: (self.tags(tensor), tensor.dtype) for key, tensor in tensors.items()}

    def _add(
        self, operation: str, operands: Any, options: Any, result: Tensor, output: int | None = None
    ) -> None:
        self._write(result, _fresh(FIRST_STEP + len(self.calls), result))
        self.calls.append(Call(operation, operands, result.numel(), options, output))

    def _write(self, tensor: Tensor, tags: Tensor) -> None:
        if not tensor.numel():
            return
        if not self.follows(tensor):
            size = tensor.untyped_storage().nbytes() // tensor.element_size()
            whole = tensor.detach().as_strided((size,), (1,), 0)
            rest = self.tags(whole) if size > tensor.numel() else torch.empty(size, dtype=torch.long)
            self._storages[_address(tensor)] = tensor, rest
        self._view(tensor).copy_(tags)

    def _view(self, tensor: Tensor) -> Tensor:
        tags = self._storages[_address(tensor)][1]
        return tags.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def users_line() -> str:
    """Return " at FILE, line N" for the user's innermost running code, or nothing if there is none."""
    frames = _frames_since_users()
    is_users = not frames[-1].f_code.co_filename.startswith(LIBRARY_FOLDERS)
    return f" at {frames[-1].f_code.co_filename}, line {frames[-1].f_lineno}" if is_users else ""


def _called_library() -> str:
    """Name the innermost function that is running in a library other than torch, NumPy or ours."""
    for frame in _frames_since_users()[:-1]:
        module = frame.f_globals.get("__name__", "")
        if module.partition(".")[0] not in ("bulwarq", "torch", "numpy", "autograd", "autoray", "contextlib"):
            return f"{module}.{frame.f_code.co_name}"
    return ""


def _frames_since_users() -> list[Any]:
    frames: list[Any] = [inspect.currentframe()]
    while frames[-1].f_back and frames[-1].f_code.co_filename.startswith(LIBRARY_FOLDERS):
        frames.append(frames[-1].f_back)
    return frames[1:]


def read_out(tensor: Tensor, through: str) -> Any:
    """Return a NumPy copy of a constant. For any other tensor, a tracer's refusal names `through`."""
    if has_torch_function((tensor,)):
        return handle_torch_function(read_out, (tensor,), tensor, through)
    return tensor.numpy(force=True).copy()


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _fresh(value: int, like: Tensor) -> Tensor:
    return torch.arange(like.numel()).reshape(like.shape) + (value << PLACE_BITS)


class _Functions(TorchFunctionMode):
    """Sees the ways out of torch, and the constructors, which no operator reports."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self.tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if func in (check_finite, check_norms):  # they read values, but change none
            return None
        if func is read_out and self.tracer.follows(args[0]):
            self.tracer.refuse_reading(args[1])
        if name in self.tracer.read_outs and self.tracer.follows(args):
            self.tracer.refuse_reading(name)
        if name == "__deepcopy__" and self.tracer.follows(args[0]):
            return args[0].clone()
        if name == "new_tensor" and self.tracer.follows(args[1:2]):
            return _stacked(args[1]).to(kwargs.get("dtype") or args[0].dtype, copy=True)
        if func in (torch.tensor, torch.as_tensor, torch.asarray) and self.tracer.follows(args[:1]):
            stacked = _stacked(args[0])
            return stacked.to(kwargs.get("dtype") or stacked.dtype, copy=func is torch.tensor)
        return func(*args, **kwargs)


def _stacked(thing: Any) -> Tensor:
    if isinstance(thing, list | tuple):
        return torch.stack([_stacked(item) for item in thing])
    return thing if isinstance(thing, Tensor) else torch.tensor(thing)
