"""fp32 master weights, and the hooks that fold gradients into them."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from mpt.precision.flat import FlatLayout, FlatStorage
from mpt.precision.gradient_hooks import GradientHooks
from mpt.precision.modules import fp32_parameters


class MasterWeights(GradientHooks):
    """Keeps an fp32 master of each trainable parameter, and turns the model's own into `dtype`.

    Give `parameters()` to the optimizer, and call `refresh()` after each step. Every gradient is
    added to its master's and freed as soon as the backward pass produces it. Norm layers and
    `fp32_modules` (globs over module names) stay in fp32; an fp32 parameter shares its master's memory.
    """

    def __init__(
        self,
        model: nn.Module,
        dtype: torch.dtype = torch.float16,
        *,
        fp32_modules: Collection[str] = (),
        storage: FlatStorage | None = None,
    ) -> None:
        trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.storage = storage or _private_storage(trainable)
        layout = self.storage.layout
        super().__init__([trainable[name] for name in layout.names])
        self._masters = [nn.Parameter(view) for view in layout.views(self.storage.weights)]
        self._gradients = [] if self.storage.gradients is None else layout.views(self.storage.gradients)
        kept = fp32_parameters(model, list(fp32_modules))
        self._homes: list[Tensor] = []
        self._halves: list[Tensor] = []
        self._sources: list[Tensor] = []
        for index, (name, working) in enumerate(zip(layout.names, self._working, strict=True)):
            master = self._masters[index].detach().copy_(working.detach())
            home = master if name in kept else master.to(dtype)
            if home is not master:
                self._halves.append(home)
                self._sources.append(master)
            working.grad = None
            working.data = home
            self._homes.append(home)
        self._hook()
        self._adopt = False
        self._adopted: set[int] = set()  # the addresses of their storages
        self._on_fold: Callable[[int], None] | None = None

    def parameters(self) -> list[nn.Parameter]:
        return list(self._masters)

    def named_parameters(self) -> list[tuple[str, nn.Parameter]]:
        return list(zip(self.storage.layout.names, self._masters, strict=True))

    def refresh(self) -> None:
        """Round the masters into the half working copies, to nearest even."""
        if self._halves:
            torch._foreach_copy_(self._halves, self._sources)

    def zero_grad(self) -> None:
        self._adopted.clear()
        for master in self._masters:
            master.grad = None

    def gradients(self) -> list[Tensor | None]:
        """Each master's gradient so far, None where nothing arrived."""
        return [master.grad for master in self._masters]

    def expect(
        self, factor: float | Tensor, *, adopt: bool = False, on_fold: Callable[[int], None] | None = None
    ) -> None:
        """Set how the next backward pass is folded.

        Its gradients are multiplied by `factor`; a tensor factor of 0 discards them, even NaN.
        With `adopt` and a factor of 1, an fp32 gradient is kept where autograd put it, which saves
        a copy but leaves the flat buffer stale; call `collect` after such a pass.
        `on_fold` gets the index of each one that arrives.
        """
        self._set_factor(factor)
        self._adopt, self._on_fold = adopt, on_fold
        # Where no gradient would be freed, one loop afterwards is cheaper than a hook for each.
        if adopt and not self._halves and self._discard is None and factor == 1 and self._is_clear():
            self.close()
        else:
            self._hook()

    @contextmanager
    def swapped(self, weights: Tensor) -> Iterator[None]:
        """Run the model on other flat fp32 weights. Nothing is written, so the masters may be shared."""
        for working, view in zip(self._working, self.storage.layout.views(weights), strict=True):
            working.data = view
        try:
            yield
        finally:
            for working, home in zip(self._working, self._homes, strict=True):
                working.data = home

    def _is_clear(self) -> bool:
        return all(master.grad is None for master in self._masters)

    def _add(self, index: int, gradient: Tensor) -> None:
        working, home = self._working[index], self._homes[index]
        if working.data_ptr() != home.data_ptr():
            # The model moved its weight, as an RNN's flatten_parameters() does, and would miss updates.
            working.data = home.copy_(working.detach())
        self._masters[index].grad = self._added(gradient, index)
        if self._on_fold:
            self._on_fold(index)

    def _added(self, gradient: Tensor, index: int) -> Tensor:
        factor, master = self._factor, self._masters[index]
        if (total := master.grad) is not None:
            return self._add_scaled(total, gradient)
        unscaled = not isinstance(factor, Tensor) and factor == 1
        if (
            self._adopt
            and unscaled
            and (gradient.dtype, gradient.stride()) == (master.dtype, master.stride())
        ):
            # Autograd may give two weights the same memory, which clipping would then divide twice.
            address = gradient.untyped_storage().data_ptr()
            if address not in self._adopted:
                self._adopted.add(address)
                return gradient
        view = self._gradients[index] if self._gradients else torch.empty_like(master)
        if gradient.dtype != torch.float32:
            # Widened first: a half gradient times its factor may leave the half range.
            return view.copy_(gradient) if unscaled else view.copy_(gradient).mul_(factor)
        return torch.mul(gradient, factor, out=view)


def _private_storage(parameters: dict[str, nn.Parameter]) -> FlatStorage:
    if not parameters:
        raise ValueError("the model has no parameter that requires a gradient")
    layout = FlatLayout(parameters)
    device = next(iter(parameters.values())).device
    weights, gradients = (torch.zeros(layout.size, dtype=torch.float32, device=device) for _ in range(2))
    return FlatStorage(layout, weights, gradients)
