"""Checks how config keys combine. `schema.py` checks each key by itself."""

from vit_jax.config import lists
from vit_jax.config.settings import AugmentSettings, Settings
from vit_jax.errors import UserError


def check_combinations(settings: Settings) -> None:
    """Refuses settings that lack a needed key, or whose keys contradict each other."""
    pp = settings.pp
    if not settings.dataset:
        raise UserError("No data is named; set --config.dataset to a folder or a TFDS name.")
    if not settings.total_steps and not settings.epochs:
        raise UserError("The run has no length; set --config.total_steps or --config.epochs.")
    if pp.augmentation == "resize_crop" and not pp.resize:
        raise UserError("pp.augment=resize_crop needs --config.pp.resize.")
    if pp.resize and pp.squash_eval and pp.augmentation != "resize_crop":
        raise UserError("pp.resize can't go with pp.squash_eval, unless pp.augment is resize_crop.")
    if pp.crop_fraction and pp.crop_fraction < 0.01:
        raise UserError(f"pp.crop_fraction must be 0 or at least 0.01, not {pp.crop_fraction:g}.")
    if pp.crop_fraction and (pp.resize or pp.squash_eval):
        raise UserError(
            "pp.crop_fraction sets the evaluation crop, and so does pp.resize or pp.squash_eval; "
            "use one of them. pp.crop_fraction=0 turns it off."
        )
    lists.levels(pp)
    lists.resolutions(settings.resolution_schedule)
    lists.depths(settings.merged_at)
    if settings.merged_share and (settings.remat or settings.scan_layers):
        raise UserError("Merged tokens can't go with remat or scan_layers; set merged_share=0.")
    _check_pretraining_keys(settings)
    _check_transfer_keys(settings)
    if settings.head.name and settings.tasks:
        raise UserError("VTAB's tasks are for classifiers, and head.name is set.")


def _check_pretraining_keys(settings: Settings) -> None:
    if not settings.epochs and (settings.warmup_epochs or settings.decay_type == "cosine_by_epoch"):
        raise UserError("warmup_epochs and decay_type=cosine_by_epoch need --config.epochs.")
    if settings.decay_type == "steps":
        if not settings.epochs or settings.end_lr is not None:
            raise UserError("decay_type=steps needs --config.epochs, and takes no end_lr.")
        if max(lists.decay_epochs(settings)) >= settings.epochs:
            raise UserError(
                f"decay_epochs ({settings.decay_epochs}) must come before the last of the "
                f"{settings.epochs:g} epochs; change it too, or shorten the run with total_steps."
            )
    elif settings.decay_epochs:
        raise UserError("Only decay_type=steps reads decay_epochs; set --config.decay_epochs=''.")
    if settings.weight_decay_by == "schedule" and not settings.base_lr:
        raise UserError("weight_decay_by=schedule needs a base_lr above 0.")
    aug = settings.aug
    if aug.randaugment == "timm" and aug.magnitude > 10:
        raise UserError(f"timm's RandAugment has magnitudes up to 10, not {aug.magnitude:g}.")
    if aug.repeats > settings.batch:
        raise UserError(f"aug.repeats ({aug.repeats}) can't exceed the batch ({settings.batch}).")


def _check_transfer_keys(settings: Settings) -> None:
    lists.seeds(settings)
    lists.lora_parts(settings.lora)
    lists.shots_and_seeds(settings.fewshot)
    if settings.keep_best and not (settings.is_one_run or settings.restore_best):
        raise UserError(
            "sweep, seeds and tasks compare last steps, so they can't go with keep_best, unless "
            "restore_best is set."
        )
    if settings.ablate and settings.tasks:
        raise UserError("ablate can't go with VTAB's tasks; run each setting in its own workdir.")
    lists.share(settings.ablate_share)
    if settings.folds == 1:
        raise UserError("Cross-validation needs folds to be 2 or more.")
    if settings.folds and (not settings.is_one_run or settings.fewshot.datasets):
        raise UserError("folds can't go with sweep, seeds, tasks or fewshot.datasets.")
    if settings.method != "full" and settings.task == "mae":
        raise UserError(f"method={settings.method} does not apply to MAE; set method=full.")
    if settings.seeds and settings.seed:
        raise UserError("Both seed and seeds are set; use one of them.")
    if settings.fewshot.datasets and (settings.method == "linear" or not settings.is_one_run):
        raise UserError(
            "fewshot.datasets follows one run whose features change, so it can't go with "
            "method=linear, sweep, seeds or tasks; use `vit-jax fewshot` on the result."
        )
    augments = settings.aug != AugmentSettings() or settings.pp.augment not in (None, "none")
    if settings.method == "linear" and augments:
        raise UserError(
            "method=linear computes each image's features once, so it can't augment; "
            "set pp.augment=none, and leave the aug keys as they are."
        )
