"""The command line. Each command is a module with a `run`, and its docstring is its usage."""

import importlib
import os
import sys
import warnings
from collections.abc import Sequence

from vit_jax.cli.arguments import HelpRequestedError
from vit_jax.errors import StoppedError, UserError, suggestion
from vit_jax.io.console import STDERR, logging_to_console
from vit_jax.names import safe_message

# The module of each command.
_COMMANDS = {
    "finetune": "finetune",
    "train": "train",
    "eval": "evaluate",
    "fewshot": "fewshot",
    "predict": "predict",
    "embed": "embed",
    "export": "export",
    "figures": "figures",
    "curves": "curves",
    "compare": "compare",
    "prepare": "prepare",
    "models": "catalogue",
    "doctor": "doctor",
}
_USAGE = """\
Vision Transformers in JAX.

  vit-jax finetune DATA --workdir=DIR [--model=SOURCE] [--minutes=N] [--config.KEY=VALUE ...]
  vit-jax [train] --config=RECIPE[:ARG] --workdir=DIR [--config.KEY=VALUE ...] [--dry_run]
  vit-jax eval    --model=SOURCE --dataset=DATA [--split=SPLIT] [--json] [--out=DIR]
  vit-jax fewshot --model=SOURCE --dataset=DATA [--shots=1,5,10,25] [--json]
  vit-jax predict --model=SOURCE [--json|--csv] [--out=DIR] [--attention] FILE_OR_FOLDER...
  vit-jax embed   --model=SOURCE --out=FILE.npz FILE_OR_FOLDER...
  vit-jax export  --model=SOURCE --format=npz|timm|transformers|onnx --out=PATH
  vit-jax figures --model=SOURCE --out=DIR [FILE_OR_FOLDER...]
  vit-jax curves  --out=FILE WORKDIR...
  vit-jax compare WORKDIR... [--format=markdown|csv|latex] [--plot=FILE]
  vit-jax prepare --dataset=DATA --out=DIR [--resize=SIDE]
  vit-jax models  [PATTERN]
  vit-jax doctor  [--json] [--workdir=DIR] [--config=RECIPE[:ARG]]

SOURCE is a name from `vit-jax models`, hf://OWNER/NAME, a gs:// or https:// address, a file or
folder of weights, or a workdir. DATA is class folders, a table, lists, tar shards or a TFDS name;
for dense models it is COCO, YOLO or VOC annotations, or label maps.
Every command takes --import=FILE_OR_MODULE, to use the models, tasks or data that it registers.
A command replaces only its own earlier outputs, unless it is given --overwrite.
`vit-jax COMMAND --help` lists a command's flags."""


def run(arguments: Sequence[str]) -> int:
    """Runs one command in this process, and returns its exit status.

    Args:
      arguments: what would follow `vit-jax` in a shell, such as `["models", "pvt"]`.
    """
    if not arguments or arguments[0] in ("-h", "--help", "--helpfull", "help"):
        print(_USAGE)
        return 0
    name, *rest = ["train", *arguments] if arguments[0].startswith("-") else arguments
    try:
        if name not in _COMMANDS:
            hint = suggestion(name, _COMMANDS) or f" The commands are {', '.join(_COMMANDS)}."
            raise UserError(f"There is no command {name!r}.{hint}")
        with logging_to_console(), warnings.catch_warnings():
            # Pillow's warning about a huge image would precede this project's own message.
            warnings.filterwarnings("ignore", "Image size .* exceeds limit")
            importlib.import_module(f"vit_jax.cli.{_COMMANDS[name]}").run(rest)
    except HelpRequestedError as request:
        print(request)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UserError, OSError) as error:
        STDERR.out(safe_message(f"Error: {error}"), highlight=False)
        return 1
    except StoppedError as stop:
        STDERR.out(safe_message(f"Stopped by SIGTERM. {stop}"), highlight=False)
        return 143
    except KeyboardInterrupt as stop:
        STDERR.out(safe_message(f"Interrupted. {stop}".strip()), highlight=False)
        return 130
    return 0
