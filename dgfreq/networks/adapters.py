"""What other libraries add to a network: a head from text (open_clip), and LoRA (peft)."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dgfreq.errors import UserError, library
from dgfreq.files import atomic, cache_folder, digest
from dgfreq.networks.backbone import Backbone


def text_head(hub_id: str, prompt: str, classes: Sequence[str]) -> Tensor:
    """(classes, D): each name's unit embedding, times CLIP's logit scale. It is made only once."""
    if "{}" not in prompt:
        raise UserError(f"head_prompt needs {{}} where the class's name goes, unlike {prompt!r}.")
    texts = [prompt.replace("{}", name.replace("_", " ")) for name in classes]
    path = cache_folder() / "text_heads" / f"{digest(hub_id, texts)}.npy"
    if not path.exists():
        open_clip = library("open_clip", "clip", '"head_init": "text"')
        try:
            with torch.random.fork_rng(devices=[]):  # A run's draws must not depend on this cache.
                model = open_clip.create_model(f"hf-hub:{hub_id}", require_pretrained=True).eval()
            tokens = open_clip.get_tokenizer(f"hf-hub:{hub_id}")(texts)
        except Exception as error:  # The hub client raises its HTTP library's errors too.
            raise UserError(
                f"A head from text needs CLIP weights with their text tower, such as "
                f"vit_base_patch16_clip_224.openai. open_clip cannot load {hub_id}: {error}"
            ) from None
        with torch.no_grad():
            rows = F.normalize(model.encode_text(tokens), dim=1) * model.logit_scale.exp()
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic(path) as file:
            np.save(file, rows.numpy())
    return torch.from_numpy(np.load(path))


def add_lora(backbone: Backbone, rank: int) -> None:
    """Low-rank updates of the linear layers in its attention. Nothing else in it trains."""
    peft = library("peft", "lora", '"trainable": "lora"')
    inside = {part for module in backbone.attention_modules() for part in module.modules()}
    names = [
        k for k, m in backbone.body.named_modules() if isinstance(m, nn.Linear) and m in inside
    ]
    if not names:
        raise UserError(f"LoRA needs a transformer, and {backbone.name!r} has no such attention.")
    # Otherwise timm reads the weight of `qkv` without calling that layer, and so skips its update.
    for module in inside:
        if hasattr(module, "qkv_bias_separate"):
            module.qkv_bias_separate = True  # type: ignore[assignment]
    config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=names)
    peft.inject_adapter_in_model(config, backbone.body)
