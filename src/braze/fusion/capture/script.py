"""A traced graph's call, taken down once so that its operations need no capturing again.

A script holds what PyTorch ran, and each queue in the place of its drain. A graph has no Python
of its own, so every call with the same layouts and numbers would do the same.
"""

import math
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from braze import settings
from braze.errors import StateError
from braze.fusion import internals, layout
from braze.fusion.capture.calls import Input, dense_layout, refuse_tensor
from braze.fusion.capture.mode import Capture, active, without_mode
from braze.fusion.capture.pending import Pending, Promise
from braze.fusion.capture.stream import Stream
from braze.fusion.layout import Layout
from braze.fusion.rules.recipes import freeze
from braze.fusion.rules.sketch import Unfusable
from braze.fusion.rules.table import READ_ONLY, ROWS
from braze.fusion.run.client import Client
from braze.fusion.run.queue import Queue
from braze.nn import PackedTensor
from braze.runtime.graph import is_recording
from braze.runtime.processor import compute_units

Values = dict[Node, Any]

_CPU = torch.device("cpu")
_MOST_KEYS = 256
_SIZE_METHODS = ("size", "dim", "numel", "stride")
_ARITHMETIC = {*filter(callable, (*vars(operator).values(), *vars(math).values()))}
_ARITHMETIC |= {torch.sym_float, torch.sym_int, torch.sym_max, torch.sym_min, torch.sym_sum}
_ARITHMETIC |= {torch.sym_sqrt, torch.Size}
# These do nothing that the mode does not see. Others may run any Python, or swap memory as `set_`.
_KNOWN = {*ROWS, *READ_ONLY, *_ARITHMETIC, F.dropout, getattr}


class _Call(NamedTuple):
    node: Node
    function: Callable[..., Any]
    reads: Sequence[Node]

    def run(self, values: Values, _stream: Stream) -> None:
        args, kwargs = _filled((self.node.args, self.node.kwargs), values)
        values[self.node] = self.function(*args, **kwargs)


class _Constant(NamedTuple):
    node: Node
    value: Any
    reads: Sequence[Node] = ()

    def run(self, values: Values, _stream: Stream) -> None:
        values[self.node] = self.value


class _Drain(NamedTuple):
    """`results` has a source, its view if any, and the nodes whose value that is."""

    queue: Queue
    reads: Sequence[Node]
    layouts: Sequence[Layout]
    results: Sequence[tuple[int, Layout | None, Sequence[Node]]]
    client: Client
    settings_key: object
    is_inference: bool

    def run(self, values: Values, stream: Stream) -> None:
        pinned, inference = settings.pinned(settings.current()), self.is_inference
        with internals.without_overrides(), pinned, internals.inference_mode(inference):
            with torch.no_grad():
                inputs = list(map(partial(_source, values), self.reads, self.layouts))
                queue = self.queue._replace(inputs=inputs)
                circumstances = self.settings_key, compute_units()
                results = self.client.run(queue, circumstances, stream.budget, stream.report)
            for id, view, nodes in self.results:
                result = results[id] if view is None else layout.view(results[id], view)
                values.update(dict.fromkeys(nodes, result))


_Step = _Call | _Constant | _Drain
# Each step, with the values that nothing reads after it.
_Script = list[tuple[_Step, list[Node]]]


class ScriptedGraph:
    """Calls `graph`. In a block, a call's second time takes down a script for the later ones."""

    def __init__(self, graph: GraphModule) -> None:
        self._graph, nodes = graph, list(graph.graph.nodes)
        self._inputs = [each for each in nodes if each.op == "placeholder"]
        calls = [_call_of(each, graph) for each in nodes if each.op != "placeholder"]
        self._whole, self._output = _with_last_uses(calls), nodes[-1]
        # Dynamo marks the nodes whose sizes or numbers depend on a tensor's elements, but not those
        # that call a subgraph with such a node.
        graphs = [each.graph for each in graph.modules() if isinstance(each, GraphModule)]
        marks = (node.meta.get("unbacked_bindings") for each in graphs for node in each.nodes)
        self._is_static = not any(marks)
        floats = {each.args[0] for each in nodes if _is_float_argument(each)}
        self._floats = [at for at, each in enumerate(self._inputs) if each in floats]
        self._scripts: dict[Hashable, _Script | None] = {}
        self._seen: set[Hashable] = set()

    def __call__(self, *inputs: Any) -> Any:
        capture = active.capture
        key = _key_of(inputs, self._floats, capture) if capture and self._is_static else None
        if capture is None or key is None:
            return self._graph.forward(*inputs)
        values = dict(zip(self._inputs, inputs, strict=True))
        if script := self._scripts.get(key):
            with without_mode(capture):
                for step, spent in script:
                    step.run(values, capture.stream)
                    _forget(values, spent)
        elif key in self._seen and key not in self._scripts:
            self._scripts[key] = _Recorder(capture, values).take_down(self._whole)
        else:
            if len(self._seen) >= _MOST_KEYS:
                self._seen, self._scripts = set(), {}
            self._seen.add(key)
            return self._graph.forward(*inputs)
        return values[self._output]


def _key_of(inputs: Sequence[Any], floats: Sequence[int], capture: Capture) -> Hashable | None:
    """All that capturing depends on, or None for a call that must be captured."""
    if capture.stream.builders or internals.modes() != [capture]:
        return None
    if internals.obstacle() or is_recording():
        return None
    modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled(), torch.get_default_dtype()
    words: list[Hashable] = [settings.current(), *modes]
    try:
        with internals.without_overrides():
            for each in (*inputs, *[inputs[at].item() for at in floats]):
                if isinstance(each, Tensor):
                    words += type(each), each.requires_grad, dense_layout(each, _CPU)[0]
                else:
                    words.append(freeze(each, refuse_tensor))
    except Unfusable:
        return None
    return tuple(words)


class _Recorder(Stream):
    """Runs a graph as a block would. If it meets what a script cannot repeat, it gives none."""

    def __init__(self, capture: Capture, values: Values) -> None:
        super().__init__(capture.stream.report, (), capture.stream.budget, is_traced=True)
        self._capture, self._values = capture, values
        self._steps: list[_Step] = []
        self._is_faithful, self._pushes = True, 0
        self._arguments: Sequence[Node] = ()
        self._read: dict[Node, tuple[int, Layout]] = {}
        # The nodes that have a value in the script, and those whose value the key decides.
        self._defined = set(values)
        self._fixed = {node for node, value in values.items() if not isinstance(value, Tensor)}

    def take_down(self, whole: _Script) -> _Script | None:
        self.report.warm_up_steps += 1
        with self._capture.using(self):
            for call, spent in whole:
                assert isinstance(call, _Call)
                self._follow(call)
                _forget(self._values, spent)
        return _with_last_uses(self._steps) if self._is_faithful else None

    def _follow(self, call: _Call) -> None:
        node, self._arguments = call.node, call.reads
        function = getattr(Tensor, str(node.target), 0) if node.op == "call_method" else node.target
        is_known = function in _KNOWN
        # A script looks a queue's inputs up as it drains. The graph's output also drains here.
        if not is_known and node.op != "get_attr":
            self.drain(node.name)
        calls, pushes = self._capture.calls, self._pushes
        call.run(self._values, self)
        value = self._values[node]
        parts = value if isinstance(value, tuple | list) else [value]
        if self._pushes > pushes or Pending in map(type, parts):
            # With more calls, PyTorch did some of it.
            self._is_faithful &= is_known and self._capture.calls <= calls + 1
            return
        is_derived = node.target in _ARITHMETIC and self._fixed >= {*call.reads}
        if is_derived or _is_size(node, value) or _is_float_argument(node):
            self._fixed.add(node)
            self._steps.append(_Constant(node, value))
        else:
            has_numbers = any(isinstance(each, int | float | complex) for each in parts)
            self._is_faithful &= self._defined >= {*call.reads}
            self._is_faithful &= node.op == "output" or not has_numbers
            self._steps.append(call)
        self._defined.add(node)

    def push(self, *operation: Any) -> int:
        self._pushes += 1
        return super().push(*operation)

    def _number_of(self, operand: Input) -> int:
        """By node, since two that share their memory now may not in a later call."""
        tensor = operand.tensor
        nodes = [each for each in self._arguments if self._values[each] is tensor]
        self._is_faithful &= len(nodes) == 1 and nodes[0] in self._defined
        if not self._is_faithful:
            return super()._number_of(operand)
        if (node := nodes[0]) not in self._read:
            self._input_numbers.clear()
            self._read[node] = super()._number_of(operand), operand.layout
        return self._read[node][0]

    def drain(self, reason: str) -> None:
        if self.recipes:
            device, _, inference, dtype = self._state
            is_usual = device == _CPU and dtype == torch.get_default_dtype()
            self._is_faithful &= is_usual and not internals.obstacle()
            self._steps.append(self._queued(inference))
            self._read = {}
        super().drain(reason)

    def _queued(self, is_inference: bool) -> _Drain:
        holders: dict[int, tuple[Promise, list[Node]]] = {}
        for node, value in self._values.items():
            if type(value) is Pending and isinstance(value._braze_promise, Promise):
                holders.setdefault(id(value), (value._braze_promise, []))[1].append(node)
                self._defined.add(node)
        results = [(x.source, x.layout if x.is_view else None, at) for x, at in holders.values()]
        held = frozenset(source for source, _, _ in results)
        queue = Queue(tuple(self.recipes), tuple(self._sources), held, (), _CPU)
        layouts = [place for _, place in self._read.values()]
        context = self._client, self._settings_key, is_inference
        return _Drain(queue, list(self._read), layouts, results, *context)


def _is_size(node: Node, value: Any) -> bool:
    is_method = node.op == "call_method" and node.target in _SIZE_METHODS
    return is_method or (node.target is getattr and isinstance(value, torch.Size))


def _is_float_argument(node: Node) -> bool:
    """Dynamo passes a float that may change as a tensor, which the graph then reads."""
    is_item = node.op == "call_method" and node.target == "item"
    return is_item and node.all_input_nodes[0].op == "placeholder"


def _source(values: Values, node: Node, expected: Layout) -> Any:
    """The key covers the graph's inputs. PyTorch's switches can change the strides of the rest."""
    tensor = values[node]
    if type(tensor) is PackedTensor:
        return tensor.packed
    if node.op == "placeholder" or layout.layout_of(tensor) == expected:
        return tensor
    is_alike = (tensor.shape, tensor.dtype) == (expected.shape, expected.dtype)
    steps = zip(expected.shape, expected.strides, tensor.stride(), strict=True)
    if not is_alike or any(size > 1 and step and not old for size, old, step in steps):
        raise StateError(f"the graph's {node.name} changed its size or dtype between like calls")
    copy = layout.allocate(expected, _CPU)
    once = tuple(slice(None if step else 1) for step in expected.strides)  # It may be broadcast.
    copy[once] = tensor[once]
    return copy


def _call_of(node: Node, graph: GraphModule) -> _Call:
    target: Any = node.target
    if node.op == "call_method":
        target = partial(_call_method, target)
    elif node.op == "call_module":
        target = graph.get_submodule(target)
    elif node.op == "get_attr":
        target = partial(operator.attrgetter(target), graph)
    elif node.op == "output":
        target = _same
    return _Call(node, target, node.all_input_nodes)


def _call_method(name: str, first: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(first, name)(*args, **kwargs)


def _same(value: Any) -> Any:
    return value


def _filled(argument: Any, values: Values) -> Any:
    """With values for nodes, and plain lists and dicts for fx's own."""
    if isinstance(argument, Node):
        return values[argument]
    if isinstance(argument, dict):
        return {name: _filled(each, values) for name, each in argument.items()}
    if isinstance(argument, slice):
        return slice(*_filled((argument.start, argument.stop, argument.step), values))
    if isinstance(argument, list | tuple):
        parts = [_filled(each, values) for each in argument]
        kind: Any = list if isinstance(argument, list) else type(argument)
        return getattr(kind, "_make", kind)(parts)
    return argument


def _with_last_uses(steps: Sequence[_Step]) -> _Script:
    last = {step.node: at for at, step in enumerate(steps) if not isinstance(step, _Drain)}
    last |= {node: at for at, step in enumerate(steps) for node in step.reads}
    script: _Script = [(step, []) for step in steps]
    for node, at in last.items():
        if node.op != "output":
            script[at][1].append(node)
    return script


def _forget(values: Values, nodes: Iterable[Node]) -> None:
    for node in nodes:
        del values[node]
