"""The command line. `python main.py --help` lists the commands."""

from vit_jax.main import main

if __name__ == "__main__":
    main()
