"""A model's tree of modules, by name."""

from collections import Counter, defaultdict
from collections.abc import Collection

from torch import Tensor, nn

from numstab_core.base.errors import NumstabError
from numstab_core.engine.module_names import inside, lineage
from numstab_core.numerics.formats import Format

_CONTAINERS = (nn.ModuleList, nn.ModuleDict)  # they hold modules, and cannot be called


def check_has_shapes(model: nn.Module) -> None:
    """Raises NumstabError if the model has lazy parameters that no run has given a shape yet."""
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise NumstabError("The model has lazy parameters. Run it once first, to give them their shapes.")


def stored_bytes(model: nn.Module, format: Format | None = None) -> int:
    """The bytes of a model's parameters and buffers. Its floats count as they are, or as if they were in `format`."""
    return sum(
        tensor.numel() * format.bits // 8 if format and tensor.is_floating_point() else tensor.nbytes
        for tensor in (*model.parameters(), *model.buffers())
    )


class ModuleTree:
    """Answers questions about a model's modules by their names. The searches for a fix ask them."""

    def __init__(self, model: nn.Module) -> None:
        self.modules = dict(model.named_modules())
        # The modules that have parameters of their own.
        self.owners = {name for name, module in self.modules.items() if list(module.parameters(recurse=False))}
        self._holders: defaultdict[Tensor, set[str]] = defaultdict(set)
        for name, module in self.modules.items():
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                self._holders[tensor].add(name)

    def in_order(self, names: Collection[str]) -> tuple[str, ...]:
        """These modules, in the order in which the model lists them."""
        return tuple(name for name in self.modules if name in names)

    def is_leaf(self, name: str) -> bool:
        return not list(self.modules[name].children())

    def tensors(self, name: str) -> set[Tensor]:
        """The floating-point parameters and buffers of the module and its parts."""
        module = self.modules[name]
        return {tensor for tensor in (*module.parameters(), *module.buffers()) if tensor.is_floating_point()}

    def matrices(self, name: str) -> set[Tensor]:
        """The parameters of the module and its parts that have two axes or more."""
        return {tensor for tensor in self.modules[name].parameters() if tensor.dim() > 1}

    def is_torchs_own(self, name: str) -> bool:
        """Whether the module is one of torch's layers, whose forward is one op on its own weights."""
        return name in self.owners and type(self.modules[name]).__module__.startswith("torch.")

    def callees(self, name: str) -> list[str]:
        """The parts of the module that its own code would call."""
        inner = (other for other in self.modules if other != name and inside(other, name))
        return [
            other for other in inner if self.caller(other) == name and not isinstance(self.modules[other], _CONTAINERS)
        ]

    def tied_to(self, name: str) -> set[str]:
        """The modules outside this one that share a tensor with it."""
        return {other for tensor in self.tensors(name) for other in self._holders[tensor] if not inside(other, name)}

    def caller(self, name: str) -> str:
        """The nearest module round it that can be called, which a list of modules cannot."""
        for outer in list(lineage(name))[1:]:
            if not isinstance(self.modules[outer], _CONTAINERS):
                return outer
        return ""


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost modules that have parts, and stand in a list or a Sequential beside others of their class."""
    children = list(model.children())
    is_list = isinstance(model, nn.ModuleList | nn.Sequential)
    class_counts = Counter(map(type, children))
    blocks = []
    for child in children:
        if is_list and class_counts[type(child)] > 1 and _is_block(child):
            blocks.append(child)
        else:
            blocks += repeated_blocks(child)
    return list(dict.fromkeys(blocks))


def _is_block(module: nn.Module) -> bool:
    return any(True for _ in module.children()) and not isinstance(module, _CONTAINERS)


def numbered_classes(model: nn.Module) -> dict[str, str]:
    """The class of each top module whose name is only a number, which says nothing on a chart's axis."""
    return {name: type(child).__name__ for name, child in model.named_children() if name.isdecimal()}
