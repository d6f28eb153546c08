"""The GPU: a race on a card, and a model of the kernels on the emulator."""
