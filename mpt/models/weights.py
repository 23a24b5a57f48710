"""Putting a run's weights into a model that was built from its description."""

from torch import Tensor, nn

from mpt.errors import InputError
from mpt.models.mapped import same_values
from mpt.precision.emulation import widen


def fill_weights(model: nn.Module, weights: dict[str, Tensor], whole: bool, as_stored: bool) -> None:
    """Load `weights`, which must be all that the model has if `whole`, and else all that it trains.

    With `as_stored`, a parameter on the meta device takes its tensor as it is, still mapped from its file.
    """
    own = {name: t for name, t in model.state_dict(keep_vars=True).items() if isinstance(t, Tensor)}
    given = {id(own[name]): name for name in reversed(weights) if name in own}
    faults = {
        **{n: "is missing" for n, t in own.items() if id(t) not in given and (whole or t.requires_grad)},
        **{n: "is unknown" for n in weights if n not in own},
        **{n: "has another shape" for n, t in weights.items() if n in own and own[n].shape != t.shape},
    }
    for name, fault in faults.items():
        raise InputError(
            f"the run's weights do not fit its model: {name} {fault}. "
            "Use the model's code, and the versions of its libraries, that the run was trained with."
        )
    empty = {name: weight for name, weight in own.items() if weight.is_meta}
    made: dict[str, nn.Parameter] = {}
    for name, weight in empty.items():
        first = given[id(weight)]
        # transformers leaves two weights untied if its files held different values for them.
        untied = name != first and name in weights and not same_values(weights[name], weights[first])
        source = name if untied else first
        if source not in made:
            value = weights[source] if as_stored else widen(weights[source]).clone()
            made[source] = nn.Parameter(value, weight.requires_grad)
        parent, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(parent), leaf, made[source])
    rest = {name: tensor for name, tensor in weights.items() if name not in empty}
    for name in rest:
        if isinstance(own[name], nn.Parameter) and own[name].dtype != rest[name].dtype:
            own[name].data = widen(own[name].data)  # or a half type would round what is loaded
    model.load_state_dict(rest, strict=False)
