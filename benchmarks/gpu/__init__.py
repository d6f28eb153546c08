"""What the GPU's suites share: their work, and what the emulator and nvcc say of its kernels."""
