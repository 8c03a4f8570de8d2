"""The command line. `python main.py --help` lists the commands."""

from vit_jax.main import launch

if __name__ == "__main__":
    launch()
