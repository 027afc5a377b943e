"""What each kind of layer computes, by NVIDIA's documentation. Nothing here is shared with a converter."""
