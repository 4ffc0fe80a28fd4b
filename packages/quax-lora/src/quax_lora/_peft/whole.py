"""Reading the tensors that an adapter's file holds whole, rather than as factors."""

from collections.abc import Mapping

import numpy as np

from .._adapt.attach import make_trainable
from .._adapter import Constant, root_of
from .._array import LoraArray
from .._base.types import Weight
from .._model import families
from .._model.kinds import is_table
from .._model.layout import of_layer, of_name
from .._model.sites import Site
from .._quantised import QuantisedArray
from .._trainable import FixedArray
from .contents import Contents
from .names import Names
from .processes import entries
from .tensors import PREFIX, Tensors, torch_axes, without_wrappers


def replaced(
    tensors: Tensors, file: Contents, names: Names, changed: Mapping[Site, Weight]
) -> dict[Site, Weight]:
    """The leaves for a file's whole tensors, given those for its factors and tokens."""
    factored = [site for site, x in changed.items() if isinstance(x, LoraArray)]
    expected, record = _expected(file, names, factored), file.record
    changes: dict[Site, Weight] = {}
    for key, tensor in tensors.items():
        if (site := names.tensor(without_wrappers(key))) is None:
            raise file.unused(key, (site.path for site in names.tree.parameters()))
        value = _as_in_model(key, tensor, site, file)
        if site in changed or site in changes:
            _check_is_base(key, value, site, file, site in factored)
        elif key in record.in_full or (site in expected and site.is_parameter):
            changes[site] = make_trainable(site.leaf, value)
        elif key in record.frozen or site in expected:
            changes[site] = _fixed(site, value)
        else:
            _check_is_base(key, value, site, file, has_factors=False)
    for site, option in expected.items():
        if site not in changed and site not in changes:
            key = names.key(site)
            if any(weight.parent == site.parent for weight in factored):
                key = ".base_layer.".join(key.rsplit(".", 1))
            raise file.missing(PREFIX + key, option)
    return changes


def _expected(file: Contents, names: Names, factored: list[Site]) -> dict[Site, str]:
    """The tensors that the config says are replaced, and by which option."""
    config, tree, expected = file.config, names.tree, {}
    if config.bias != "none":
        beside = factored if config.bias == "lora_only" else None
        expected = dict.fromkeys(tree.biases(beside), "bias")
    # PEFT saves a module's statistics with it. Our record lists those that we do.
    statistics = [] if file.is_ours else [x for x in tree.sites if x.is_statistic]
    for site in *tree.parameters(), *statistics:
        if config.saves(names.key(site)):
            expected[site] = "modules_to_save"
    return expected


def _check_is_base(
    key: str, value: np.ndarray, site: Site, file: Contents, has_factors: bool
) -> None:
    """PEFT stores embeddings and heads beside their updates. They must be ours."""
    is_head = families.is_head(site.parent) or families.is_lm_head(site.parent)
    if not (is_head or is_table(site) or (has_factors and ".base_layer." in key)):
        raise file.error(
            f'{PREFIX}{key} is unused: neither "bias" nor "modules_to_save" in '
            f"{file.config.path.name} calls for it."
        )
    if not matches(site, value, entries(site.leaf)).all():
        raise file.error(
            f"{PREFIX}{key} differs from the model's {site.path!r}: the adapter was "
            "trained on another base. If only this tensor differs, copy it from the "
            "file into the model first."
        )


def _as_in_model(
    key: str, tensor: np.ndarray, site: Site, file: Contents
) -> np.ndarray:
    """A tensor from the file, in the model's own order of axes."""
    shape, where = site.shape, PREFIX + key
    if site.is_bias and tensor.ndim == 1 and tensor.size == np.prod(shape):
        return tensor.reshape(shape)
    value = tensor
    if tensor.ndim == len(shape) and key.endswith(".weight"):
        value = tensor.transpose(np.argsort(torch_axes(site)))
        known = of_layer(site) or of_name(site)
        if len(shape) == 2 and known and known.kind == "linear" and not file.is_ours:
            # The file may hold one of GPT-2's Conv1D layers, which are (in, out).
            if shape[0] != shape[1]:
                value = value if value.shape == shape else value.T
            elif file.config.fan_in_fan_out:
                raise file.error(
                    f"{where} is square, and nothing says whether it is (in, out) or "
                    "(out, in). Load the adapter onto the checkpoint's own dict, and "
                    "convert that to your model."
                )
    if value.shape != shape:
        raise file.error(
            f"{where} has shape {tensor.shape}, which does not fit {site.path!r}, of "
            f"shape {shape}. Check that this is the adapter's base model, with the "
            "same vocabulary."
        )
    return value


def matches(site: Site, theirs: np.ndarray, ours: np.ndarray) -> np.ndarray:
    """Which entries from the file are the model's own, up to rounding."""
    ours, theirs = ours.astype(np.float32), theirs.astype(np.float32)
    # Either side may have been rounded to bfloat16, and ours may be quantised.
    slack = 2**-7 * np.abs(theirs) + 1e-7
    if isinstance(root := root_of(site.leaf), QuantisedArray):
        step = 0.16 if root.format == "nf4" else 0.004
        slack = slack + step * np.abs(theirs).max()
    return np.abs(ours - theirs) <= slack


def _fixed(site: Site, value: np.ndarray) -> Weight:
    """The leaf for a tensor that the file replaces, but that is not to be trained."""
    ours = entries(site.leaf)
    if np.array_equal(ours, value.astype(ours.dtype)):
        return site.leaf
    return FixedArray(site.leaf, Constant(value))
