"""What differs between the CPU and each kind of accelerator."""
