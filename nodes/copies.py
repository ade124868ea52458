"""A MODEL on several devices, each with weights of its own that the host loads and unloads."""

from weakref import WeakKeyDictionary

import torch
from comfy import model_management
from comfy.model_patcher import ModelPatcher
from torch import nn

from ..hiar_core.devices import find_device

ALL = "all"

# Keyed by the module that a MODEL's clones share, so the copies last exactly as long as it does.
_copies: WeakKeyDictionary[nn.Module, dict[object, ModelPatcher]] = WeakKeyDictionary()


def named_devices(text: str, model: ModelPatcher) -> list[torch.device]:
    """From a list such as "cuda:0, cuda:1". Empty is the model's own device."""
    names = text.lower().replace(",", " ").replace("gpu:", "cuda:").split()
    if names == [ALL]:
        found = model_management.get_all_torch_devices()
    else:
        found = [find_device(name) for name in names]
    if any(found.count(device) > 1 for device in found if device.type != "cpu"):
        # Two threads would share the host's buffers for streaming weights in.
        raise ValueError(f"devices names a GPU twice, which gains nothing: {text!r}")
    return found or [model.load_device]


def copies_made(model: ModelPatcher) -> int:
    return len(_copies.get(model.model, ()))


def on_device(model: ModelPatcher, device: torch.device, repeat: int, static: bool) -> ModelPatcher:
    """`model`, with its LoRAs, for `device`.

    Args:
        repeat: how many earlier stages are on this CPU. The host's layers keep state while
            they fetch weights, so threads can't share them.
        static: give the weights fixed addresses, which compilation needs.
    """
    static = static and model.is_dynamic()
    if device == model.load_device and not repeat and not static:
        return model
    copies, key = _copies.setdefault(model.model, {}), (device, repeat, static)
    if key not in copies:
        copies[key] = _retargeted(_reloaded(model, static), device)
    pristine = copies[key]
    patched = model.clone(static, model_override=pristine.get_clone_model_override())
    # When a clone dies, the host goes on tracking its weights through its parent.
    patched.parent, patched.hook_backup = pristine, pristine.hook_backup
    return _retargeted(patched, device)


def _reloaded(model: ModelPatcher, static: bool) -> ModelPatcher:
    """As the host's `deepclone_multigpu` does, but with no link back that would pin `model`."""
    if model.cached_patcher_init is None:
        raise ValueError(
            "this MODEL's loader can't make a second copy, which several devices or compile need. "
            "Use HiAR Load Model or the stock Load Diffusion Model."
        )
    factory, arguments, *index = model.cached_patcher_init
    loaded = factory(*arguments, **({"disable_dynamic": True} if static else {}))
    return loaded[index[0]] if index else loaded


def _retargeted(model: ModelPatcher, device: torch.device) -> ModelPatcher:
    model.load_device = device
    if model.is_dynamic():
        model.register_load_device(device)
    return model
