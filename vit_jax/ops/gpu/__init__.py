"""Forms of the operations that suit a GPU, whose step is bound by its memory's bandwidth.

They were tuned on the output of XLA's GPU compiler (`--target`), and use only plain operations.
"""
