import os

# Without these, torch_xla and JAX may probe for a cloud TPU.
os.environ["PJRT_DEVICE"] = "CPU"
os.environ["JAX_PLATFORMS"] = "cpu"
