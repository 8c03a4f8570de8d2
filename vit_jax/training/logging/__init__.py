"""Records a run's progress in files, in TensorBoard and in trackers."""
