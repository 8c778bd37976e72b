"""What a step may use beyond plain PyTorch. Each feature plugs into `capture/` through `Feature`."""
