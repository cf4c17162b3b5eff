"""The training of the pretrained models."""
