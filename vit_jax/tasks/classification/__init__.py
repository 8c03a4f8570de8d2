"""Classification with one label or many, and regression. `task.py` is the place to start."""
