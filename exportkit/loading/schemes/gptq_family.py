"""What GPTQ and AWQ share: their tensors' names, and GPTQModel's settings, since it saves both."""

from __future__ import annotations

from exportkit.loading.schemes.scheme import Scheme
from exportkit.loading.schemes.settings import FORMATS, Settings

_READ = (*FORMATS, "bits", "group_size", "desc_act", "sym", "pack_dtype", "dynamic", "activation")
# How the codes were chosen, and which kernel to run them with.
_HARMLESS = (
    *("act_group_aware", "backend", "batch_size", "block_name_to_quantize", "cache_block_outputs", "dataset"),
    *("damp_auto_increment", "damp_percent", "disable_exllama", "exllama_config", "lm_head", "max_input_length"),
    *("meta", "method", "model_file_base_name", "model_name_or_path", "model_seqlen", "pad_token_id", "tokenizer"),
    *("module_name_preceding_first_block", "modules_in_block_to_quantize", "modules_to_not_convert"),
    *("static_groups", "true_sequential", "use_cuda_fp16", "use_exllama"),
)


class GptqFamily(Scheme):
    companions = r"\.(qweight|qzeros|scales|g_idx)$"
    own_settings: tuple[str, ...] = ()

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.check(settings)
        if settings.values.get("activation"):
            self.unrounded.add("activations")
        if unknown := settings.unknown((*_READ, *_HARMLESS, *self.own_settings)):
            self.doubts.append(
                f"exportkit does not know the quantization settings {', '.join(unknown)}, and took them to leave the "
                "meaning of the codes as it is."
            )

    def check(self, settings: Settings) -> None:
        settings.refuse_any("rotation", "adapter", "is_marlin_format")
        settings.choice("pack_dtype", ["int32"], "int32")
        settings.choice("method", [settings.method], settings.method)

    def settings_of(self, path: str) -> Settings:
        """The first pattern in `dynamic` that matches a module changes its settings. `-:` marks plain modules."""
        dynamic = self.settings.within(self.settings.values.get("dynamic") or {}, "dynamic")
        for pattern, changes in dynamic.values.items():
            if not pattern.startswith("-:") and dynamic.matches(pattern.removeprefix("+:"), path):
                settings = dynamic.within({**self.settings.values, **dynamic.within(changes, pattern).values}, pattern)
                self.check(settings)
                return settings
        return self.settings
