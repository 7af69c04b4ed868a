"""Put a saved peft adapter on its base model, whole or not at all."""

from __future__ import annotations

import torch

from exportkit.contract.options import PathLike
from exportkit.errors import InputError, brief
from exportkit.loading.checkpoint import ADAPTER_CONFIG, Checkpoint, find
from exportkit.system.files import plain_json, read_json

WEIGHTS = "adapter_model.safetensors"
_OTHER_TASKS = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")


def refuse_adapter_task(name: str, task: object) -> None:
    if task in _OTHER_TASKS:
        raise InputError(
            f"{name} is a {getattr(task, 'value', task)} adapter, and exporting it as a language model would drop its "
            "trained head. exportkit takes causal language models only. Pass a CAUSAL_LM adapter."
        )


def find_adapter(adapter: PathLike | None, base: Checkpoint) -> Checkpoint | None:
    """The one that is named, or else one in the model's own folder, which transformers would apply too."""
    if adapter is not None:
        checkpoint = find(adapter, extra=[WEIGHTS])
    elif (base.folder / ADAPTER_CONFIG).is_file() and (base.folder / "config.json").is_file():
        base.fetch([WEIGHTS])
        if not any(base.folder.glob("adapter_model.*")):
            return None
        checkpoint = base
    else:
        return None
    if not all(any(checkpoint.folder.glob(name)) for name in (ADAPTER_CONFIG, "adapter_model.*")):
        raise InputError(f"{checkpoint.name} lacks {ADAPTER_CONFIG} or its weights. Pass a folder that peft saved.")
    refuse_adapter_task(checkpoint.name, read_json(checkpoint.folder / ADAPTER_CONFIG).get("task_type"))
    return checkpoint


def with_adapter(model: torch.nn.Module, adapter: Checkpoint) -> torch.nn.Module:
    try:
        import peft
    except ImportError as error:
        raise InputError(f"The adapter in {adapter.name} needs peft. Install it with `pip install peft`.") from error
    with plain_json(adapter.folder) as folder:
        try:
            adapted = peft.PeftModel.from_pretrained(model, str(folder))
            unused = adapted.load_adapter(str(folder), adapted.active_adapter).unexpected_keys  # only this call tells
            stored = peft.load_peft_weights(str(folder), device="cpu")
            needed = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
            if unused:  # peft saves a trained head under two names, and reads one
                unused = set(unused) - set(peft.get_peft_model_state_dict(adapted, save_embedding_layers=True))
        except Exception as error:
            raise InputError(
                f"{adapter.name} does not fit this model ({brief(error)}). Pass its own base model."
            ) from error
    if missing := sorted(set(needed) - set(stored)):
        raise InputError(f"{adapter.name} has missing weights, such as {missing[0]}. Pass its own base model.")
    if unused:
        raise InputError(
            f"{adapter.name} holds {min(unused)}, which this model would drop. Pass its own base model, and the "
            f"{ADAPTER_CONFIG} that it was trained with."
        )
    return adapted.eval()
