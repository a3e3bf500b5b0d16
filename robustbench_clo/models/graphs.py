"""Records an exported network as a plain graph of torch's operators, in float32 and with ordinary layers."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn
lazy from torch.fx.experimental.proxy_tensor import make_fx

from robustbench_clo.core.errors import CloBenchError

aten = torch.ops.aten


def record(network: Callable[[Tensor], Tensor], example: Tensor) -> fx.GraphModule:
    """Record one pass. All that does not depend on the images, such as sums on shapes, is computed once."""
    with warnings.catch_warnings(action="ignore"):  # they concern the libraries' own code
        traced = make_fx(lambda images: network(images), pre_dispatch=True, _error_on_data_dependent_ops=False)
        module: fx.GraphModule = traced(example.clone())
    _refuse_training_mode(module.graph)
    _fold_constants(module, example)
    (images,) = module.graph.find_nodes(op="placeholder")
    for node in list(module.graph.nodes):
        if node.op == "call_function":
            _make_portable(node, images)
            _use_layer(module, node)
    module.graph.eliminate_dead_code()
    return module


def is_random(node: fx.Node) -> bool:
    # Dropout and attention draw numbers only while training, and such an export has been refused.
    draws = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return draws and not any(word in str(node.target) for word in ("dropout", "attention"))


def _arguments(node: fx.Node) -> dict[str, Any]:
    """An operator's arguments by name, with its defaults."""
    declared = node.target._schema.arguments if isinstance(node.target, torch._ops.OpOverload) else []
    names = [each.name for each in declared]
    return (
        {each.name: each.default_value for each in declared} | dict(zip(names, node.args, strict=False)) | node.kwargs
    )


def _refuse_training_mode(graph: fx.Graph) -> None:
    for arguments in map(_arguments, graph.nodes):
        drops = arguments.get("train") and arguments.get("p")
        if drops or (arguments.get("training") and arguments.get("running_mean") is not None):
            raise CloBenchError("It was exported in training mode. Call model.eval(), and export it again.")


def _fold_constants(module: fx.GraphModule, example: Tensor) -> None:
    graph, interpreter = module.graph, fx.Interpreter(module, garbage_collect_values=False)
    interpreter.run(example.clone())
    values, varying = interpreter.env, set[fx.Node]()
    for node in graph.nodes:
        is_written = node.op == "call_function" and isinstance(values[node], Tensor) and values[node]._version > 0
        if node.op == "placeholder" or is_random(node) or is_written or not varying.isdisjoint(node.all_input_nodes):
            varying.add(node)
            if node.target in (aten.item.default, aten.is_nonzero.default):
                raise CloBenchError("Its graph branches on the image. Load the network in a file.py:factory instead.")
    for number, node in enumerate([node for node in graph.nodes if node not in varying]):
        if isinstance(value := values[node], Tensor) and not varying.isdisjoint(node.users):
            name = f"constant{number}"
            module.register_buffer(name, (value.float() if value.is_floating_point() else value).detach())
            with graph.inserting_before(node):
                node.replace_all_uses_with(graph.get_attr(name))
    for node in reversed(graph.nodes):
        is_check = str(node.target).startswith(("aten._assert", "aten.sym_constrain", "aten.result_type"))
        if not node.users and (is_check or node not in varying):
            graph.erase_node(node)


def _make_portable(node: fx.Node, images: fx.Node) -> None:
    """Free an operator from the device, precision and memory layout that it was recorded with."""

    def portable(value: Any) -> Any:
        return torch.float32 if isinstance(value, torch.dtype) and value.is_floating_point else value

    node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), portable)
    arguments = _arguments(node)
    if node.target in (aten.view.default, aten._unsafe_view.default):
        node.target = aten.reshape.default
    elif node.target in (aten.to.device, aten.to.dtype_layout, aten._to_copy.default):
        node.target, node.kwargs = aten.to.dtype if arguments["dtype"] else aten.clone.default, {}
        node.args = node.args[0], *filter(None, [arguments["dtype"]])
    elif "device" in node.kwargs:
        with node.graph.inserting_before(node):
            node.update_kwarg("device", node.graph.call_function(getattr, (images, "device")))


def _use_layer(module: fx.GraphModule, node: fx.Node) -> None:
    """Replace a convolution, dense layer or batch norm by torch's module, which tuning can fold and cast."""
    arguments = _arguments(node)
    sources = {name: each for name, each in arguments.items() if name != "input" and isinstance(each, fx.Node)}
    if "weight" not in sources or any(each.op != "get_attr" for each in sources.values()):
        return
    tensors = {name: getattr(module, str(each.target)) for name, each in sources.items()}
    shape, has_bias = tensors["weight"].shape, "bias" in tensors
    layer: nn.Module
    if node.target is aten.conv2d.default:
        settings = {name: arguments[name] for name in ("stride", "padding", "dilation", "groups")}
        layer = nn.Conv2d(shape[1] * settings["groups"], shape[0], shape[2:], bias=has_bias, device="meta", **settings)
    elif node.target is aten.linear.default and len(shape) == 2:
        layer = nn.Linear(shape[1], shape[0], has_bias, device="meta")
    elif node.target is aten.batch_norm.default and len(tensors) == 4 and node.meta["val"].ndim == 4:
        layer = nn.BatchNorm2d(shape[0], arguments["eps"])
    else:
        return
    for name, tensor in tensors.items():
        setattr(layer, name, nn.Parameter(tensor.contiguous()) if name in ("weight", "bias") else tensor)
    module.add_module(node.name, layer.eval())
    node.op, node.target, node.args, node.kwargs = "call_module", node.name, (arguments["input"],), {}
