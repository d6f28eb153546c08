"""What every launcher stands on: the device, its memory, the compiler, and the queue of launches."""
