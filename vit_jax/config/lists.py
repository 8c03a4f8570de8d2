"""Keys that hold several values. A flag can't set a list, so they are text with commas."""

from vit_jax.config.settings import FewshotSettings, LoraSettings, Settings
from vit_jax.errors import UserError

# The layers that each name in `lora.targets` stands for.
_LORA_LAYERS: dict[str, tuple[str, ...]] = {x: (x,) for x in ("query", "key", "value", "out")}
_LORA_LAYERS["mlp"] = ("Dense_0", "Dense_1")


def items(text: str) -> list[str]:
    """What lies between the commas."""
    return [item.strip() for item in text.split(",") if item.strip()]


def seeds(settings: Settings) -> list[int]:
    """`seeds`, or `seed` if that is unset."""
    return _integers("seeds", settings.seeds, 0) if settings.seeds else [settings.seed]


def decay_epochs(settings: Settings) -> list[int]:
    """The epochs after which `decay_type=steps` lowers the rate."""
    return _integers("decay_epochs", settings.decay_epochs or "", 1)


def shots_and_seeds(fewshot: FewshotSettings) -> tuple[list[int], list[int]]:
    """The probe's numbers of images for a class, and the seeds that draw them."""
    shots = _integers("few-shot shots", fewshot.shots, 1)
    return shots, _integers("few-shot seeds", fewshot.seeds, 0)


def lora_targets(lora: LoraSettings) -> set[str]:
    """The names of the dense layers that get adapters."""
    targets = items(lora.targets.lower())
    if not targets or set(targets) - _LORA_LAYERS.keys():
        raise UserError(
            f"lora.targets takes some of {','.join(_LORA_LAYERS)}, not {lora.targets!r}."
        )
    return {layer for target in targets for layer in _LORA_LAYERS[target]}


def _integers(name: str, text: str, least: int) -> list[int]:
    given = items(text)
    numbers = [int(item) for item in given if item.isdecimal() and least <= int(item) < 2**31]
    if not given or len(set(numbers)) != len(given):
        raise UserError(
            f"The {name} must be different whole numbers from {least} up, with commas between "
            f"them, not {text!r}."
        )
    return numbers
