"""Resizing uint8 photos of any size to the pixels that Pillow and torchvision give, in operators that TensorRT has."""
