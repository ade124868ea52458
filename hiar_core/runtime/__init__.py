"""Running stages on devices: workers, threads, torch.distributed ranks and progress."""
